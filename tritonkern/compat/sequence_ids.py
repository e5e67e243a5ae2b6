"""`seq_idx`, with which mamba_ssm and causal-conv1d pack sequences, as the `cu_seqlens` of the native ops."""

from typing import NamedTuple, overload

import torch
from torch import Tensor

from tritonkern.runtime.checks import INDICES, check_tensor


class VarlenBatch(NamedTuple):
    """A batch laid end to end. Sequences firsts[b] up to firsts[b + 1] are those of batch row b."""

    cu_seqlens: Tensor
    firsts: Tensor

    def initial_states(self, states: Tensor | None) -> Tensor | None:
        """A row's state belongs to its first sequence. The others start from zero."""
        if states is None:
            return None
        spread = states.new_zeros((len(self.cu_seqlens) - 1, *states.shape[1:]))
        return spread.index_copy_(0, self.firsts[:-1], states)

    def final_states(self, states: Tensor) -> Tensor:
        return states[self.firsts[1:] - 1]


def to_varlen(seq_idx: Tensor, x: Tensor, cu_seqlens: Tensor | None = None) -> VarlenBatch:
    """For x [batch, T, ...]. Without `cu_seqlens` this waits for the device, to learn how many sequences there are."""
    check_tensor("seq_idx", seq_idx, x.shape[:2], INDICES, x.device)
    batch, length = seq_idx.shape
    if cu_seqlens is not None:
        if batch != 1:
            raise ValueError(f"the batch is {batch}; expected 1, since cu_seqlens packs the sequences")
        check_tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), INDICES, x.device)
        return VarlenBatch(cu_seqlens, torch.arange(2, device=x.device) * (len(cu_seqlens) - 1))
    rows = torch.arange(batch + 1, device=x.device)
    if length == 0:
        return VarlenBatch(torch.zeros_like(rows), rows)
    starts = torch.ones(batch * length + 1, dtype=torch.bool, device=x.device)
    starts[:-1].view(batch, length)[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    cu_seqlens = starts.nonzero()[:, 0]
    return VarlenBatch(cu_seqlens, torch.searchsorted(cu_seqlens, rows * length))


@overload
def end_to_end(x: Tensor) -> Tensor: ...
@overload
def end_to_end(x: None) -> None: ...
def end_to_end(x: Tensor | None) -> Tensor | None:
    """[batch, T, ...] -> [1, batch * T, ...]."""
    return None if x is None else x.flatten(0, 1)[None]
