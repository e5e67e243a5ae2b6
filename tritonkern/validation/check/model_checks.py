"""Checks of a whole model on one device, or split over several."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tritonkern.files.model_file import ModelFile
from tritonkern.model.loading import Model, load
from tritonkern.runtime.internals import watching_ops
from tritonkern.runtime.registry import using_references
from tritonkern.runtime.trees import tree_leaves
from tritonkern.timing.block_check import CHECKED_TOKENS, check_blocks
from tritonkern.timing.clocks import seconds
from tritonkern.validation.check.baseline import Baseline, Predictions
from tritonkern.validation.check.report import FAIL, PASS, SKIP, Result, at_most, attempt

MAX_DIVERGENCE, MAX_DISAGREEMENT = 0.02, 0.1
# In nats, from the token that decoding chose to the best one of a prefill. Rounding may swap tokens that nearly tie.
MAX_SHORTFALL = 0.5
REQUESTS, REPLY_TOKENS, PASSAGE_TOKENS = 10, 12, 160
# A first request may take this factor of the tenth, and these seconds more. One compile takes longer.
FIRST_FACTOR, FIRST_SECONDS = 1.5, 0.25

PASSAGE = (
    "A canal lock lifts a boat from one level of water to another. The boat enters through the lower gates, which "
    "close behind it. The keeper then opens the sluices at the upper end, and water flows into the chamber until it "
    "is as high as the canal above. Only then can the upper gates be opened, because until that moment the weight of "
    "the water holds them shut. Going down is the same in reverse. Each passage uses one chamber of water, so a busy "
    "canal needs a reservoir at its highest point. A chamber that is 20 metres long, 5 metres wide and 3 metres deep "
    "holds 300 cubic metres.\n\ndef volume(length, width, depth):\n    return length * width * depth\n"
)
QUESTIONS = {
    "capital": ("The capital of Italy is Rome. The capital of Spain is Madrid. The capital of France is", "Paris"),
    "counting": ("1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,", "13"),
    "weekdays": ("The days of the week are Monday, Tuesday, Wednesday,", "Thursday"),
}
NEEDLE, SECRET = "The code that opens the boathouse is", "7294"
FILLER = " The river runs past the mill, and the road follows it down to the sea."


def check_placement(action: Callable[[], object], *devices: torch.device) -> Iterator[Result]:
    """An op on GPU tensors has no other path than its kernel, so the tensors' devices are the proof."""
    ours, elsewhere = set[str](), set[str]()

    def watch(name: str, arguments: Any, run: Callable[[], Any]) -> Any:
        if name.startswith("tritonkern::"):
            ours.add(name)
        for each in tree_leaves(arguments):
            if isinstance(each, Tensor) and each.is_floating_point() and each.dim() and each.device not in devices:
                elsewhere.add(name)
        return run()

    with watching_ops(watch):
        action()
    note = f"off the device: {', '.join(sorted(elsewhere))}" if elsewhere else f"{len(ours)} ops"
    yield Result("every op ran on the device", PASS if ours and not elsewhere else FAIL, note=note)


class ModelChecks:
    """Logits are held against `baseline`, or else, if `use_reference`, against the references on the CPU.

    Those keep a float32 cache, so what `kv_cache` loses counts as an error.

    After `run`, `predictions` and `answered` are what a baseline of this device would hold.
    """

    def __init__(
        self,
        file: ModelFile,
        device: torch.device | Sequence[torch.device],
        baseline: Baseline | None,
        use_reference: bool,
        needle_tokens: int,
        kv_cache: str | None = None,
    ) -> None:
        self.file, self.baseline, self.use_reference = file, baseline, use_reference and not baseline
        self.model = load(file, device, kv_cache=kv_cache)
        self.needle_tokens = min(needle_tokens, self.model.context - REPLY_TOKENS)
        if baseline:
            self.tokens = baseline.predictions.tokens
        elif self.model.tokenizer:
            self.tokens = self.model.tokenizer.encode(PASSAGE)[:PASSAGE_TOKENS]
        else:
            self.tokens = [index * 7919 % self.model.vocabulary for index in range(PASSAGE_TOKENS)]
        self.predictions: Predictions | None = None
        self.answered: dict[str, bool] = {}

    def run(self, skipped: Collection[str] = ()) -> Iterator[Result]:
        """Requests come first, while the model is as a user's first request finds it."""
        for name in MODEL_CHECKS:
            if name not in skipped:
                yield from attempt(name, getattr(self, f"_{name}"))

    @cached_property
    def _reference(self) -> Model:
        return load(self.file, "cpu", mtp=False)

    def _requests(self) -> Iterator[Result]:
        model, replies = self.model, []

        def request() -> None:
            replies.append(model.generate(self.tokens, REPLY_TOKENS, stop_tokens=()).tokens)

        on_gpu, name = all(device.type == "cuda" for device in model.devices), "seconds of the first request"
        times = [seconds(request, model.device) for _ in range(REQUESTS if on_gpu else 2)]
        if on_gpu:
            yield at_most(name, times[0], FIRST_FACTOR * times[-1] + FIRST_SECONDS, f"the tenth took {times[-1]:.3g}")
        else:
            yield Result(name, SKIP, note="not on a GPU")
        yield at_most("replies that differ from the first", sum(reply != replies[0] for reply in replies), 0)
        logits = model.logits(self.tokens + replies[0][:-1])[len(self.tokens) - 1 :]
        chosen = logits.gather(1, torch.tensor(replies[0], device=logits.device)[:, None])
        yield at_most("decoding against prefill, nats", float((logits.amax(1, True) - chosen).max()), MAX_SHORTFALL)

    def _placement(self) -> Iterator[Result]:
        return check_placement(partial(self.model.logits, self.tokens), *self.model.devices)

    def _blocks(self) -> Iterator[Result]:
        for each in check_blocks(self.model.engine.decoder, [CHECKED_TOKENS]):
            yield at_most(f"block {each.block} ({each.kind})", each.error, each.tolerance)

    def _logits(self) -> Iterator[Result]:
        logits = self.model.logits(self.tokens)
        self.predictions = Predictions.of(self.tokens, logits)
        yield at_most("logits that are not finite", int((~logits.isfinite()).sum()), 0)
        if self.baseline:
            expected, source = self.baseline.predictions, f"against a baseline from {self.baseline.made_on}"
        elif self.use_reference:
            with using_references():
                expected = Predictions.of(self.tokens, self._reference.logits(self.tokens))
            source = "against the references on the CPU"
        else:
            yield Result("KL divergence", SKIP, note="the model is large: give --baseline, or --reference and wait")
            return
        yield at_most("KL divergence", expected.divergence(logits), MAX_DIVERGENCE, source)
        yield at_most("top-1 disagreement", 1 - expected.agreement(logits), MAX_DISAGREEMENT, source)

    def _answers(self) -> Iterator[Result]:
        for name, (prompt, answer) in QUESTIONS.items():
            yield self._ask(f"known answer: {name}", prompt, answer)

    def _needle(self) -> Iterator[Result]:
        tokenizer, needle = self.model.tokenizer, f" {NEEDLE} {SECRET}."
        repeats = 0
        if tokenizer:
            bare, once, twice = (len(tokenizer.encode(f"{needle}{FILLER * count} {NEEDLE}")) for count in range(3))
            repeats = max((self.needle_tokens - max(bare, 2 * once - twice)) // (twice - once), 0)
        prompt = f"{FILLER * (repeats // 3)}{needle}{FILLER * (repeats - repeats // 3)} {NEEDLE}"
        yield self._ask(f"needle in {self.needle_tokens:,} tokens", prompt, SECRET)

    def _ask(self, name: str, prompt: str, answer: str) -> Result:
        """A wrong reply is the model's own, and no failure, if the baseline or the reference is wrong too."""
        if self.model.tokenizer is None:
            return Result(name, SKIP, note="the file has no tokenizer")
        reply = self.model.generate(prompt, REPLY_TOKENS).text or ""
        self.answered[name] = answer in reply
        if answer in reply:
            return Result(name, PASS)
        known = self.baseline.answered.get(name, True) if self.baseline else True
        if self.use_reference:
            with using_references():
                known = answer in (self._reference.generate(prompt, REPLY_TOKENS).text or "")
        if known:
            return Result(name, FAIL, note=f"expected {answer!a}, got {reply!a}")
        return Result(name, SKIP, note=f"the {'baseline' if self.baseline else 'reference'} misses it too")


MODEL_CHECKS = ("requests", "placement", "blocks", "logits", "answers", "needle")
