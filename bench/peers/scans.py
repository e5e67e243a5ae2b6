"""mamba_ssm's and flash-linear-attention's scans, on the inputs of ours."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tritonkern.tools.options import say


def _mamba_ssm(module: Any, a: dict[str, Any], chunk: int, _: int) -> object:
    tensors = a["x"], a["dt"], a["A"], a["B"], a["C"]
    extras = {"D": a["D"], "dt_bias": a["dt_bias"], "dt_softplus": True, "return_final_states": True}
    if "cu_seqlens" in a:
        extras |= {"cu_seqlens": a["cu_seqlens"], "seq_idx": a["seq_idx"], "return_varlen_states": True}
    return module.mamba_chunk_scan_combined(*tensors, chunk, **extras)


def _fla(module: Any, a: dict[str, Any], chunk: int, _: int) -> object:
    tensors = a["q"], a["k"], a["v"], a["g"], a["beta"]
    fused = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "use_gate_in_kernel"), True)
    extras = {"A_log": a["A_log"], "dt_bias": a["dt_bias"], "output_final_state": True, "chunk_size": chunk}
    return module.chunk_gated_delta_rule(*tensors, **fused, **extras, cu_seqlens=a.get("cu_seqlens"))


PEERS = {
    "ssd": ("mamba_ssm.ops.triton.ssd_combined", _mamba_ssm, (64, 128, 256)),
    "delta": ("fla.ops.gated_delta_rule", _fla, (32, 64)),
}


@cache
def _load(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        say(f"{name.split('.')[0]} is skipped: {error}.")
        return None


def of(op: str, inputs: dict[str, Any]) -> dict[str, list[Callable[[int], object]]]:
    """The installed peer of `op`, with a call for each of its chunk sizes. It is given packed copies, untimed."""
    if op not in PEERS or not inputs["A"].is_cuda or (module := _load(PEERS[op][0])) is None:
        return {}
    name, call, chunks = PEERS[op]
    packed = {key: value.contiguous() if isinstance(value, Tensor) else value for key, value in inputs.items()}
    packed["A_log"] = (-inputs["A"]).log()
    if "cu_seqlens" in inputs:
        packed["seq_idx"] = torch.repeat_interleave(inputs["cu_seqlens"].diff()).int()[None]
    return {name.split(".")[0]: [partial(call, module, packed, chunk) for chunk in chunks]}
