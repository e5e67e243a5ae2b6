"""Importing this registers every op as `torch.ops.tritonkern.NAME`, as loading an exported program needs."""

# ruff: noqa: F401
import tritonkern.attention.ops
import tritonkern.attention.rope
import tritonkern.compat.foreign_states
import tritonkern.compat.vllm_gguf
import tritonkern.delta
import tritonkern.layers.activations
import tritonkern.layers.conv
import tritonkern.layers.norms
import tritonkern.layers.router
import tritonkern.mmq
import tritonkern.quant
import tritonkern.sampling.commit
import tritonkern.sampling.processors
import tritonkern.sampling.verify
import tritonkern.ssd
