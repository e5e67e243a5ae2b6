"""The engine's record of each request that has not ended, and the outputs that it has yet to return."""

from array import array
from dataclasses import dataclass

from tritonkern.engine.lookup import Lookup
from tritonkern.engine.plan import Plan
from tritonkern.engine.request import MAX_LOGPROBS, Output, Request
from tritonkern.engine.scheduler import Sequence
from tritonkern.runtime.errors import TooLargeError


def check_request(request: Request, plan: Plan) -> None:
    drafting, vocabulary = plan.drafting, plan.meta_model.vocabulary
    if not len(request.prompt):
        raise ValueError("the prompt is empty; it needs at least one token")
    if len(request.prompt) > plan.context:
        raise TooLargeError(f"{len(request.prompt):,} tokens do not fit the context of {plan.context:,}")
    for name, ids in (
        ("", (request.ids.min(), request.ids.max())),
        (" of logit_bias", request.sampling.logit_bias or ()),
    ):
        if outside := [token for token in ids if not 0 <= token < vocabulary]:
            raise ValueError(f"token id {outside[0]}{name} is outside the vocabulary of {vocabulary:,}")
    for name in ("logprobs", "prompt_logprobs"):
        if not 0 <= (getattr(request, name) or 0) <= MAX_LOGPROBS:
            raise ValueError(f"{name} is {getattr(request, name)}; expected 0 to {MAX_LOGPROBS}")
    if request.lookup and not drafting.drafts:
        raise ValueError(f"lookup is on, but the model makes no drafts: {drafting.note}")
    most = drafting.drafts if drafting.file or request.lookup or request.drafter else 0
    if (request.draft_length or 0) > most:
        raise ValueError(
            f"draft_length is {request.draft_length}, but {f'mtp_max is {most}' if most else drafting.note}"
        )


@dataclass(eq=False, kw_only=True)
class Job(Sequence):
    """A sequence with its `request`. It ends when it has `end` tokens."""

    request: Request
    end: int
    lookup: Lookup | None
    # From its first admission. None until then.
    cached_tokens: int | None = None
    # The prompt's tokens whose logits or log-probabilities have been queued, and have been read.
    scored: int = 0
    scores_read: int = 0
    ended: bool = False

    @classmethod
    def of(cls, request: Request, plan: Plan) -> "Job":
        tokens = array("i", request.ids.astype("int32").tobytes())
        scores = request.prompt_logprobs is not None or bool(request.on_logits)
        # The last token is never fed back, so it takes no position.
        end = min(len(tokens) + request.max_tokens, plan.context + 1)
        return cls(
            tokens,
            limit=max(end - 1, len(tokens)),
            micro_batch=plan.micro_batch(len(tokens)),
            shares_passes=request.share_passes,
            reuses=request.cache_prompt and not scores,
            caches=request.cache_prompt,
            boundaries=tuple(request.boundaries),
            group=(id(request.drafter), request.draft_length),
            request=request,
            end=end,
            lookup=Lookup(tokens) if request.lookup else None,
            scored=0 if scores else len(tokens),
        )

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


class Outbox:
    """Gathers one output for each request in a step."""

    def __init__(self) -> None:
        self.outputs: dict[Request, Output] = {}
        # The jobs that have ended, and may still have their row, slot and pages.
        self.ended: list[Job] = []

    def of(self, job: Job) -> Output:
        if job.request not in self.outputs:
            self.outputs[job.request] = Output(job.request, cached_tokens=job.cached_tokens or 0)
        return self.outputs[job.request]

    def end(self, job: Job, reason: str | Exception) -> None:
        if not job.ended:
            output, job.ended = self.of(job), True
            output.finish_reason, output.error = (reason, None) if isinstance(reason, str) else ("error", reason)
            self.ended.append(job)
