"""A prefill pass as the host describes it, and as the one tensor that carries it to each stage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tritonkern.nets.batch import ForwardBatch


class PromptChunk(NamedTuple):
    """The next `tokens` of the sequence in `slot`, from position `start`."""

    tokens: Sequence[int]
    slot: int
    start: int


class PassShape(NamedTuple):
    """`length` tokens, which may be `padded`, of so many `sequences`. The last tokens' logits have `rows` rows."""

    length: int
    padded: bool
    sequences: int
    rows: int

    @property
    def has_graph(self) -> bool:
        return self.padded and self.sequences == 1

    @property
    def _stride(self) -> int:
        """Even, since a field at an odd address would compile other variants."""
        return self.rows // 2 * 2 + 2

    def pack(self, chunks: Sequence[PromptChunk]) -> np.ndarray:
        """The header: cu_seqlens, the slots, the starts and each sequence's last row, and then the tokens."""
        header = np.zeros(4 * self._stride + self.length, np.int64)
        fields, end = header[: 4 * self._stride].reshape(4, -1), 0
        for index, (tokens, slot, start) in enumerate(chunks):
            header[fields.size + end :][: len(tokens)] = tokens
            end += len(tokens)
            fields[0, index + 1], fields[1:, index] = end, (slot, start, end - 1)
        return header

    def unpack(self, header: Tensor) -> tuple[Tensor, ForwardBatch, Tensor]:
        """The tokens [1, length], their batch, and the index [rows] of each sequence's last token."""
        cu_seqlens, slots, starts, lasts = header[: 4 * self._stride].view(4, -1)
        count = self.sequences
        batch = ForwardBatch.prefill(slots[:count], starts[:count], cu_seqlens[: count + 1], self.length, self.padded)
        return header[None, 4 * self._stride :], batch, lasts[: self.rows]
