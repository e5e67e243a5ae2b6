"""flash-linear-attention's gated delta rule. Shapes are those of `delta_scan`."""

import warnings
from typing import Any

import torch
from torch import Tensor

from tritonkern.delta import delta_scan, delta_step
from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.recurrent.sequences import check_sequences
from tritonkern.runtime.checks import check_choice, check_tensor
from tritonkern.runtime.errors import UnsupportedError


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    *,
    chunk_size: int = 64,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    transpose_state_layout: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns o like v, and the float32 states or None.

    `chunk_size`, `cu_seqlens_cpu` and `chunk_indices` only plan fla's launches, and do not change the result.
    """
    if cp_context is not None:
        raise UnsupportedError("cp_context is not supported: tritonkern has no context parallelism")
    check_choice("chunk_size", chunk_size, (16, 32, 64))
    if cu_seqlens is None and not (cu_seqlens_cpu is None and chunk_indices is None):
        raise ValueError("cu_seqlens_cpu and chunk_indices need cu_seqlens")
    beta, options = _gates(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval, use_gate_in_kernel, A_log, dt_bias)
    values_first = _values_first(state_v_first, transpose_state_layout)
    return _run(
        q, k, v, g, beta, initial_state, cu_seqlens, output_final_state, values_first,
        may_step=False, scale=scale, normalize=use_qk_l2norm_in_kernel, **options,
    )  # fmt: skip


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """As `chunk_gated_delta_rule`, with a step kernel for up to 16 tokens. `initial_state` is left as it is."""
    if gk is not None or gv is not None:
        raise UnsupportedError("gk and gv are not supported: tritonkern has one decay for each head")
    if use_gate_in_kernel and g is None:
        raise ValueError("use_gate_in_kernel needs g")
    check_tensor("v", v)
    g = v.new_zeros(v.shape[:3]) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    beta, options = _gates(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval, use_gate_in_kernel, A_log, dt_bias)
    values_first = _values_first(state_v_first, transpose_state_layout)
    return _run(
        q, k, v, g, beta, initial_state, cu_seqlens, output_final_state, values_first,
        may_step=True, scale=scale, normalize=use_qk_l2norm_in_kernel, **options,
    )  # fmt: skip


def _values_first(state_v_first: bool, old_name: bool | None) -> bool:
    if old_name is None:
        return state_v_first
    if state_v_first:
        raise ValueError("transpose_state_layout is the old name of state_v_first; expected only one of them")
    warnings.warn("transpose_state_layout is deprecated: use state_v_first", DeprecationWarning, stacklevel=3)
    return old_name


def _gates(
    beta: Tensor, sigmoid: bool, doubled: bool, raw_decay: bool, A_log: Tensor | None, dt_bias: Tensor | None
) -> tuple[Tensor, dict[str, Any]]:
    """beta, and the native keywords that say how to read it and g."""
    if doubled and not sigmoid:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True")
    if raw_decay != (A_log is not None) or (dt_bias is not None and not raw_decay):
        raise ValueError("use_gate_in_kernel needs A_log, and A_log and dt_bias need use_gate_in_kernel=True")
    if doubled:
        check_tensor("beta", beta)
        beta, sigmoid = 2 * beta.float().sigmoid(), False
    if A_log is not None:
        check_tensor("A_log", A_log)
    return beta, {"A": None if A_log is None else -A_log.float().exp(), "dt_bias": dt_bias, "beta_sigmoid": sigmoid}


def _run(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, cu_seqlens: Tensor | None,
    return_state: bool, values_first: bool, may_step: bool, **options: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    for name, tensor in ("q", q), ("k", k), ("v", v):
        check_tensor(name, tensor, ("batch", "T", "heads", "dim"))
    dtype = v.dtype
    if not q.dtype == k.dtype == dtype:
        q, k, v = q.float(), k.float(), v.float()
    if state is not None:
        sizes = (v.shape[3], k.shape[3]) if values_first else (k.shape[3], v.shape[3])
        check_sequences(v, cu_seqlens, state, (v.shape[2], *sizes))
        state = state.mT if values_first else state
    if may_step and state is not None and cu_seqlens is None and v.shape[1] <= MAX_STEP_TOKENS:
        state = state.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        o = delta_step(state, q, k, v, g, beta, **options)
    else:
        o, state = delta_scan(q, k, v, g, beta, state, cu_seqlens, **options)
    o = o if o.dtype == dtype else o.to(dtype)
    if not return_state:
        return o, None
    return o, state.mT.contiguous() if values_first else state
