"""llama.cpp's matmuls, through its shared libraries. They read and write float32, and quantize and sort inside."""

import ctypes
from ctypes import c_bool, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bench.operations.measuring import median_seconds

CONTEXT_BYTES = 4 << 20
# ggml captures a graph only after it has seen it run unchanged.
WARM_UPS = 3


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """Calling it calls `ggml_<name>`. Integers go as 64 bits, and the result is taken as a pointer."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self.library, self.device = ctypes.CDLL(str(folder / "libggml.so"), ctypes.RTLD_GLOBAL), device
        self("backend_load_all_from_path", bytes(folder))
        name = "CPU" if device.type == "cpu" else f"{'ROCm' if torch.version.hip else 'CUDA'}{device.index}"
        self.backend = self("backend_init_by_name", name.encode(), None)
        if not self.backend.value:
            raise ValueError(f"the llama.cpp in {folder} has no backend {name}")

    def __call__(self, name: str, *args: object) -> c_void_p:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*(c_int64(arg) if isinstance(arg, int) else arg for arg in args)))

    def hold(self, blocks: Tensor, ggml_type: Type, copies: int) -> "GgmlWeights":
        return GgmlWeights(self, blocks, ggml_type, copies)


class _Arena:
    """A ggml context, whose tensors get one buffer on the device and are then filled from torch's."""

    def __init__(self, ggml: Ggml) -> None:
        self.ggml, self.context = ggml, ggml("init", _ContextOptions(CONTEXT_BYTES, None, True))
        self.sources: list[tuple[c_void_p, Tensor]] = []

    def tensor(self, source: Tensor, ggml_type: Type) -> c_void_p:
        data, (weights, nbytes) = source.contiguous().view(torch.uint8), GGML_QUANT_SIZES[ggml_type]
        sizes = (c_int64 * 4)(data.shape[-1] // nbytes * weights, *reversed(data.shape[:-1]))
        self.sources.append((self.ggml("new_tensor", self.context, int(ggml_type), data.dim(), sizes), data))
        return self.sources[-1][0]

    def fill(self) -> None:
        self.buffer = self.ggml("backend_alloc_ctx_tensors", self.context, self.ggml.backend)
        if not self.buffer.value:
            raise ValueError("llama.cpp could not allocate its tensors")
        for tensor, data in self.sources:
            if data.is_cuda:
                interface = {
                    "shape": data.shape,
                    "typestr": "|u1",
                    "data": (self.ggml("get_data", tensor).value, False),
                }
                torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface | {"version": 2})).copy_(data)
            else:
                self.ggml("backend_tensor_set", tensor, c_void_p(data.data_ptr()), 0, data.nbytes)

    def free(self) -> None:
        self.ggml("backend_buffer_free", self.buffer)
        self.ggml("free", self.context)


class GgmlWeights(_Arena):
    """Copies of one weight in ggml's memory."""

    def __init__(self, ggml: Ggml, blocks: Tensor, ggml_type: Type, copies: int) -> None:
        super().__init__(ggml)
        self.copies = [self.tensor(blocks, ggml_type) for _ in range(copies)]
        self.fill()

    def matmul_seconds(self, x: Tensor, ids: Tensor | None, calls: int) -> float:
        """A call's time in a graph of `calls`. With `ids` [calls, T, top_k], each call has its own routing."""
        ggml, arena = self.ggml, _Arena(self.ggml)
        graph = ggml("new_graph", arena.context)
        wide = (x if ids is None or x.dim() == 3 else x[:, None]).float()
        for call in range(calls):
            operands = self.copies[call % len(self.copies)], arena.tensor(wide, Type.F32)
            if ids is None:
                result = ggml("mul_mat", arena.context, *operands)
            else:
                result = ggml("mul_mat_id", arena.context, *operands, arena.tensor(ids[call], Type.I32))
            ggml("build_forward_expand", graph, result)
        arena.fill()
        taken = median_seconds(lambda: ggml("backend_graph_compute", ggml.backend, graph), ggml.device, WARM_UPS)
        arena.free()
        return taken / calls
