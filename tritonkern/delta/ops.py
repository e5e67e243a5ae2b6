"""The public functions of the gated delta rule."""

import torch
from torch import Tensor

from tritonkern.delta.scan import launch_scan
from tritonkern.delta.step import launch_step
from tritonkern.recurrent.pool import check_pool, new_record, update_record_shape
from tritonkern.recurrent.sequences import check_sequences, new_results
from tritonkern.recurrent.tiles import MAX_KEY_DIM
from tritonkern.ref import delta as reference
from tritonkern.runtime.checks import check_choice, check_tensor
from tritonkern.runtime.registry import register

_scan = register(
    "delta_scan",
    launch_scan,
    reference.delta_scan,
    lambda q, k, v, g, beta, initial_state, cu_seqlens, *_: new_results(
        v, cu_seqlens, v.shape[2], k.shape[3], v.shape[3]
    ),
)
_step = register(
    "delta_step",
    launch_step,
    reference.delta_step,
    lambda states, q, k, v, *_: v.new_empty(v.shape),
    ("states", "record"),
)


def delta_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize: bool = False,
    A: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_sigmoid: bool = False,
    head_order: str = "grouped",
) -> tuple[Tensor, Tensor]:
    """Scan whole sequences. Returns o like v, and the float32 states [sequences, heads, key_dim, value_dim].

    q and k are [batch, T, key_heads, key_dim]; v is [batch, T, heads, value_dim]; g and beta are [batch, T, heads].
    With cu_seqlens [sequences + 1] the batch is 1. The log decay is g, or A * softplus(g + dt_bias) with A [heads].
    `normalize` gives q and k unit length, and `scale` defaults to key_dim^-0.5. Value head j reads key head
    j // (heads / key_heads) if `head_order` is "grouped", and j % key_heads if it is "tiled", as in GGUF files.
    """
    state_shape = _check_inputs(q, k, v, g, beta, A, dt_bias, head_order)
    check_sequences(v, cu_seqlens, initial_state, state_shape)
    return _scan(q, k, v, g, beta, initial_state, cu_seqlens, scale, normalize, A, dt_bias, beta_sigmoid, head_order)


def delta_step(
    states: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
    A: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_sigmoid: bool = False,
    head_order: str = "grouped",
    slots: Tensor | None = None,
    record: Tensor | None = None,
    accepted: Tensor | None = None,
    speculative: bool = False,
) -> Tensor:
    """Advance the float32 pool `states` [slots, heads, key_dim, value_dim] in place, and return o like v.

    The inputs are those of `delta_scan`, with T up to 16. The last four keywords are those of `ssd_step`.
    """
    state_shape = _check_inputs(q, k, v, g, beta, A, dt_bias, head_order)
    check_pool(states, v, state_shape, update_record_shape(*state_shape), slots, record, accepted, speculative)
    options = (scale, normalize, A, dt_bias, beta_sigmoid, head_order)
    return _step(states, q, k, v, g, beta, *options, slots, record, accepted, speculative)


def delta_record(states: Tensor, tokens: int) -> Tensor:
    """A rollback log for speculative steps of up to `tokens` tokens on the pool `states`, indexed by slot."""
    check_tensor("states", states, ("slots", "heads", "key_dim", "value_dim"), (torch.float32,))
    return new_record(states, update_record_shape(*states.shape[1:]), tokens)


def _check_inputs(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A: Tensor | None, dt_bias: Tensor | None, head_order: str
) -> tuple[int, int, int]:
    """Returns the shape of one state."""
    check_tensor("v", v, ("batch", "T", "heads", "value_dim"))
    batch, length, heads, value_dim = v.shape
    device = v.device
    check_tensor("k", k, (batch, length, "key_heads", "key_dim"), (v.dtype,), device)
    check_tensor("q", q, k.shape, (v.dtype,), device)
    check_tensor("g", g, (batch, length, heads), device=device)
    check_tensor("beta", beta, (batch, length, heads), device=device)
    key_heads, key_dim = k.shape[2:]
    if 0 in (heads, value_dim, key_heads) or heads % key_heads:
        raise ValueError(f"v has {heads} heads of {value_dim}; expected a nonzero multiple of k's {key_heads} heads")
    if not 1 <= key_dim <= MAX_KEY_DIM:
        raise ValueError(f"k has a key_dim of {key_dim}; expected 1 to {MAX_KEY_DIM}")
    if A is not None:
        check_tensor("A", A, (heads,), device=device)
    if dt_bias is not None:
        if A is None:
            raise ValueError("dt_bias is given without A; expected both, or a g that is already the log decay")
        check_tensor("dt_bias", dt_bias, (heads,), device=device)
    check_choice("head_order", head_order, ("grouped", "tiled"))
    return heads, key_dim, value_dim
