"""Weights with their float64 answers."""

from functools import lru_cache

import torch

import tritonkern as tk
from tritonkern.ref import matmul as ref
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.ref.formats import FORMATS
from tritonkern.synthetic.weights import random_blocks

NAMES = [kind.name for kind in FORMATS]
QUANTIZED = [kind.name for kind, form in FORMATS.items() if form.block_weights > 1]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@lru_cache(maxsize=2)
def weight(kind, shape, device, deviation=None):
    """A QuantWeight, and the same weight as the references take it."""
    blocks = random_blocks(kind, shape, device, deviation=deviation)
    return tk.QuantWeight.from_blocks(blocks, kind), (blocks, kind)


def assert_within(out, expected, dtype, op="matmul"):
    assert out.dtype == dtype
    assert relative_error(out, expected, per_row=True) <= TOLERANCES[op][dtype]


def check_dense(kind, rows, x, deviation=None, **options):
    w, stored = weight(kind, (rows, x.shape[-1]), x.device, deviation)
    out = tk.matmul(x, w, **options)
    assert_within(
        out, ref.matmul(x.double(), stored), x.dtype, "matmul_q8_1" if options.get("activations") else "matmul"
    )
    return out


def check_routed(kind, experts, rows, x, ids, **options):
    w, stored = weight(kind, (experts, rows, x.shape[-1]), x.device)
    out, op = tk.moe_matmul(x, w, ids, **options), "matmul_q8_1" if options.get("activations") else "matmul"
    assert_within(out, ref.moe_matmul(x.double(), stored, ids), x.dtype, op)
    return out


def random_ids(tokens, experts, top_k, device):
    return torch.rand(tokens, experts, device=device).argsort(1)[:, :top_k]
