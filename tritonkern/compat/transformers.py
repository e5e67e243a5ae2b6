"""Route transformers' hybrid models through tritonkern.

Each model's file calls its scans and convolutions by module-level names, which is where transformers itself binds
mamba_ssm, causal-conv1d and fla. The functions here have those names and signatures. Models pass all their own keywords
along, so unlike the drop-in modules these have to tolerate ones that mean nothing to them.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor, nn

from tritonkern.compat import causal_conv1d, fla, mamba_ssm, transformers_gguf
from tritonkern.layers.norms import gated_norm_op
from tritonkern.runtime.checks import check_choice, check_tensor
from tritonkern.runtime.errors import UnsupportedError


def causal_conv1d_fn(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
    dilation: int = 1, *, seq_idx: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    if dilation != 1:
        raise UnsupportedError(f"a dilation of {dilation} is not supported")
    return causal_conv1d.causal_conv1d_fn(hidden_states, weight, bias, seq_idx, activation=activation)


def causal_conv1d_update(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    return causal_conv1d.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)


def mamba2_chunk_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int,
    D: Tensor | None = None, dt_bias: Tensor | None = None, initial_states: Tensor | None = None,
    dt_softplus: bool = False, dt_limit: Sequence[float] = (0.0, math.inf), return_final_states: bool = False,
    *, z: Tensor | None = None, seq_idx: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    return mamba_ssm.mamba_chunk_scan_combined(
        hidden_states, dt, A, B, C, chunk_size, D, z, dt_bias, initial_states, seq_idx, None, dt_softplus, dt_limit,
        return_final_states,
    )  # fmt: skip


def mamba2_selective_state_update(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False, z: Tensor | None = None,
    **_: Any,
) -> Tensor:  # fmt: skip
    return mamba_ssm.selective_state_update(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)


def torch_chunk_gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, chunk_size: int = 64,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    *, cu_seqlens: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    options = initial_state, output_final_state, use_qk_l2norm_in_kernel
    return fla.chunk_gated_delta_rule(query, key, value, g, beta, None, *options, cu_seqlens=cu_seqlens)


def torch_recurrent_gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    *, cu_seqlens: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    options = None, initial_state, output_final_state, use_qk_l2norm_in_kernel
    return fla.fused_recurrent_gated_delta_rule(query, key, value, g, None, None, beta, *options, cu_seqlens=cu_seqlens)


def _gated_norm(norm: Any, x: Tensor, gate: Any, gate_first: bool) -> Tensor:
    """One kernel for the ten passes in float32 that follow each scan. Some versions have no groups."""
    weight = norm.weight
    check_tensor("weight", weight, ("hidden_size",))
    hidden_size = weight.shape[0]
    check_tensor("hidden_states", x, (*x.shape[:-1], hidden_size), device=weight.device)
    check_tensor("gate", gate, x.shape, device=weight.device)
    check_choice("activation", getattr(norm, "activation", "silu"), ("silu",))
    y = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, weight.dtype) if gate_first else x.dtype)
    rows = x.reshape(-1, hidden_size), gate.reshape(-1, hidden_size)
    gains = weight.contiguous().view(-1, getattr(norm, "group_size", hidden_size))
    gated_norm_op(y.view(-1, hidden_size), None, *rows, gains, norm.variance_epsilon, gate_first)
    return y


def gate_then_norm(self: nn.Module, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    return _gated_norm(self, hidden_states, gate, True)


def norm_then_gate(self: nn.Module, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return _gated_norm(self, hidden_states, gate, False)


_MAMBA = causal_conv1d_fn, causal_conv1d_update, mamba2_chunk_scan, mamba2_selective_state_update
_DELTA = causal_conv1d_fn, causal_conv1d_update, torch_chunk_gated_delta_rule, torch_recurrent_gated_delta_rule
MODELS: dict[str, Sequence[Callable[..., Any]]] = {
    "mamba2": _MAMBA,
    "nemotron_h": _MAMBA,
    "granitemoehybrid": _MAMBA,
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _DELTA,
}


def _parameters(function: Callable[..., Any]) -> list[str]:
    # With the kernels library installed, transformers' functions are modules.
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def _routed(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    theirs = _parameters(stock)
    if not theirs or theirs != _parameters(ours)[: len(theirs)]:
        raise UnsupportedError(f"it has unknown parameters ({', '.join(theirs)})")
    name = ours.__name__

    def route(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if args and isinstance(args[0], nn.Module):
            tensors = [*tensors, *args[0].parameters()]
        if transformers_gguf.needs_gradient(*tensors) or tensors[0].device.type not in ("cuda", "cpu"):
            return stock(*args, **kwargs)
        try:
            return ours(*args, **kwargs)
        except (TypeError, ValueError) as error:  # arguments are checked before any state changes
            warnings.warn(f"transformers runs its own {name}, as tritonkern cannot: {error}", stacklevel=2)
            return stock(*args, **kwargs)

    route.__wrapped__ = stock  # type: ignore[attr-defined]
    return route


class Patch:
    """`patched` names what was replaced, and `skipped` says why the rest was not. It is also a context manager."""

    active: "Patch | None" = None

    def __init__(self) -> None:
        self.patched: list[str] = []
        self.skipped: dict[str, str] = {}
        self._originals: list[tuple[Any, str, Any]] = []

    def _apply(self, label: str, plan: Callable[..., list[tuple[Any, str, Any]]], *args: Any) -> None:
        """Set every (owner, attribute, value) of `plan(*args)`, or none of them."""
        try:
            changes = plan(*args)
            self._originals += [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
        except (AttributeError, ImportError, UnsupportedError) as error:
            self.skipped[label] = str(error)
            return
        for change in changes:
            setattr(*change)
        self.patched.append(label)

    def undo(self) -> None:
        """Put transformers' own code back. GGUF layers that have been repacked go on using tritonkern."""
        while self._originals:
            setattr(*self._originals.pop())
        if Patch.active is self:
            Patch.active = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Patch(patched={self.patched}, skipped={self.skipped})"


def _plan_function(model: str, ours: Callable[..., Any]) -> list[tuple[Any, str, Any]]:
    module = import_module(f"transformers.models.{model}.modeling_{model}")
    return [(module, ours.__name__, _routed(ours, getattr(module, ours.__name__)))]


def _plan_norm(model: str) -> list[tuple[Any, str, Any]]:
    """The class has a different prefix in each model and version."""
    module = import_module(f"transformers.models.{model}.modeling_{model}")
    found = [value for name, value in vars(module).items() if name.endswith("RMSNormGated")]
    if len(found) != 1:
        raise UnsupportedError(f"it has {len(found)} gated norms")
    ours = gate_then_norm if MODELS[model] is _MAMBA else norm_then_gate
    return [(found[0], "forward", _routed(ours, found[0].forward))]


def patch_transformers() -> Patch:
    """Run the scans, steps, convolutions, gated norms and packed GGUF layers of transformers' models on tritonkern.

    It holds for the whole process, loaded models included, until `undo`. A second call returns the same handle.
    """
    if Patch.active is None:
        version, patch = import_module("transformers").__version__, Patch()
        for model, functions in MODELS.items():
            for ours in functions:
                patch._apply(f"{model}.{ours.__name__}", _plan_function, model, ours)
            patch._apply(f"{model}.gated_norm", _plan_norm, model)
        patch._apply("gguf", transformers_gguf.plan)
        Patch.active = patch
        if patch.skipped:
            reasons = "; ".join(f"{label}: {reason}" for label, reason in patch.skipped.items())
            warnings.warn(f"in transformers {version}, tritonkern could not patch {reasons}", stacklevel=2)
    return Patch.active
