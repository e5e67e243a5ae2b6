"""What OpenAI's two completion APIs share: the envelope of an answer or a chunk, usage, and log-probabilities."""

from tritonkern.engine.request import Logprob
from tritonkern.server.apis.base import Api, new_id
from tritonkern.server.jobs import Choice, Job
from tritonkern.server.service import Service
from tritonkern.server.wire import Json, event

FINGERPRINT = "tritonkern"


def token_bytes(service: Service, token: int) -> bytes:
    """A file with no vocabulary has only ids to show."""
    tokenizer = service.model.tokenizer
    return tokenizer.spelling(token) if tokenizer else b"token_id:%d" % token


def logprob_entries(service: Service, logprobs: list[Logprob]) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        spelled = token_bytes(service, token)
        return {"id": token, "token": spelled.decode(errors="replace"), "bytes": list(spelled), "logprob": logprob}

    return [entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]} for each in logprobs]


def finish_reason(choice: Choice) -> str:
    result = choice.reply.result()
    return "length" if result.finish_reason != "stop" else "tool_calls" if result.tool_calls else "stop"


class Envelope:
    def __init__(self, api: Api, prefix: str, kind: str, include_usage: bool) -> None:
        self._fields = {"id": new_id(prefix), "object": kind, "created": api.created, "model": api.service.name}
        self._fields["system_fingerprint"] = FINGERPRINT
        self._include_usage = include_usage

    def whole(self, job: Job, choices: list[Json]) -> Json:
        usage = job.usage()
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }
        return {**self._fields, "choices": choices, "usage": counts, "timings": usage.timings()}

    def chunk(self, choice: Json) -> bytes:
        return event({**self._fields, "choices": [choice]})

    def ending(self, choice: Choice, fields: Json) -> bytes:
        """The timings go with the usage, or else with each choice's last chunk."""
        last = {"index": choice.index, **fields, "logprobs": None, "finish_reason": finish_reason(choice)}
        timings = {} if self._include_usage else {"timings": choice.usage.timings()}
        return event({**self._fields, "choices": [last], **timings})

    def closing(self, job: Job) -> bytes:
        return (event(self.whole(job, [])) if self._include_usage else b"") + b"data: [DONE]\n\n"
