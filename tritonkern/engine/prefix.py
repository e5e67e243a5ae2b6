"""Prefix caching for a conversation: prefills a prompt only from where it leaves the cached sequence."""

from collections.abc import Sequence

from torch import Tensor

from tritonkern.engine.runner import Checkpoint, Runner


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class Prefix:
    """The `tokens` that a conversation left in slot 0, and how many of them its last prompt `reused`.

    A recurrent state cannot be rolled back, so one checkpoint is kept, at the last token that is expected to last.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.reused, self._rewinds, self._whole = 0, -1, False
        self._checkpoint = Checkpoint(0, [])

    def prefill(self, runner: Runner, prompt: Tensor, ids: list[int], lasting: int) -> Tensor:
        """Make `prompt` (as a list, `ids`) the sequence, and return its last logits. `lasting` tokens should stay."""
        # One token at least is prefilled, for its logits.
        shared = shared_length(self.tokens, ids[:-1]) if self._rewinds == runner.rewinds[0] else 0
        if self._checkpoint.length > shared:
            self._checkpoint = Checkpoint(0, [])
        if not runner.cache.is_recurrent:
            runner.rewind(Checkpoint(shared, []))
        elif not (self._whole and 0 < shared == runner.lengths[0]):
            runner.rewind(self._checkpoint)
        self.reused = runner.lengths[0]
        self.tokens, self._rewinds, self._whole = ids[: self.reused], runner.rewinds[0], False
        if runner.cache.is_recurrent and self.reused < (lasting := min(lasting, len(ids) - 1)):
            runner.prefill(prompt[self.reused : lasting])
            self._checkpoint, self.tokens = runner.checkpoint(), ids[:lasting]
        return runner.prefill(prompt[runner.lengths[0] :])

    def extend(self, runner: Runner, ids: list[int]) -> None:
        """A reply has ended in good order, so the state is exactly that of the start of `ids`."""
        self.tokens, self._whole = ids[: runner.lengths[0]], True
