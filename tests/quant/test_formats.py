"""Every format against gguf's own dequantizer: the reference, the packed layout and the kernel."""

import copy
import pickle

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tritonkern.quant import QuantWeight, dequantize, embed, packing
from tritonkern.ref import quant as ref
from tritonkern.ref.formats import FORMATS
from tritonkern.synthetic.weights import random_blocks

every_format = pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)


def random_bytes(kind, *rows):
    """Any bytes at all, so scales are also subnormal, infinite and NaN. A row is no whole number of tiles."""
    form = FORMATS[kind]
    blocks = {1: 77, 32: 11, 256: 3}[form.block_weights]
    return torch.randint(256, (*rows, blocks * form.block_bytes), dtype=torch.uint8)


def by_gguf(blocks, kind):
    with np.errstate(all="ignore"):
        return torch.tensor(gguf.quants.dequantize(blocks.cpu().numpy(), kind))


def assert_same(out, expected):
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@every_format
def test_reference_equals_gguf(kind):
    blocks = random_bytes(kind, 2, 50)
    assert_same(ref.dequantize(blocks, kind), by_gguf(blocks, kind))


@every_format
def test_kernel_equals_gguf(kind, device):
    blocks = random_bytes(kind, 2, 19)
    assert_same(dequantize(QuantWeight.from_blocks(blocks, kind, device)), by_gguf(blocks, kind))


@every_format
def test_packing_loses_nothing(kind, device):
    blocks = random_bytes(kind, 3, 37)
    w = QuantWeight.from_blocks(blocks, kind, device)
    assert torch.equal(w.to_blocks().cpu(), blocks)
    packed = packing.pack(blocks, FORMATS[kind], device, at_once=2000)
    assert torch.equal(packing.unpack(packed, FORMATS[kind], *w.shape[1:], at_once=2000).cpu(), blocks)


@every_format
def test_packed_size_is_within_five_percent(kind):
    form = FORMATS[kind]
    for columns in (1024, 5120) if form.block_weights == 256 else (576, 1856):
        blocks = torch.empty((64, columns // form.block_weights * form.block_bytes), dtype=torch.uint8, device="meta")
        assert QuantWeight.from_blocks(blocks, kind).nbytes <= 1.05 * blocks.nbytes


@every_format
def test_embed_picks_rows_and_zeroes_unknown_ids(kind, device):
    blocks = random_blocks(kind, (37, 256))
    ids = torch.tensor([[36, 0, -1], [17, 37, 17]])
    expected = by_gguf(blocks, kind)[ids.clamp(0, 36)] * ((ids >= 0) & (ids < 37))[..., None]
    assert_same(embed(QuantWeight.from_blocks(blocks, kind, device), ids.to(device)), expected)
    assert_same(ref.embed(blocks, kind, ids), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_types_are_rounded_to_nearest(dtype, device):
    blocks = random_blocks(Type.Q6_K, (16, 256))
    assert_same(
        dequantize(QuantWeight.from_blocks(blocks, "Q6_K", device), dtype), by_gguf(blocks, Type.Q6_K).to(dtype)
    )


def test_copies_and_pickles_keep_the_bytes(device):
    blocks = random_blocks(Type.Q4_K, (5, 256))
    w = QuantWeight.from_blocks(blocks.numpy(), Type.Q4_K, device)
    for other in pickle.loads(pickle.dumps(w)), copy.deepcopy(w), w.to("cpu").to(device):
        assert (other.shape, other.ggml_type, other.device) == ((5, 256), Type.Q4_K, device)
        assert torch.equal(other.to_blocks().cpu(), blocks)


@pytest.mark.parametrize(
    ("blocks", "kind", "message"),
    [
        (torch.zeros(4, 54, dtype=torch.uint8), Type.TQ1_0, "TQ1_0 is not supported"),
        (torch.zeros(4, 54, dtype=torch.uint8), 99, "99 is not supported"),
        (torch.zeros(4, 143, dtype=torch.uint8), Type.Q4_K, "144-byte Q4_K"),
        (torch.zeros(144, dtype=torch.uint8), Type.Q4_K, r"shape \[144\]"),
        (torch.zeros(0, 144, dtype=torch.uint8), Type.Q4_K, "not empty"),
        (torch.zeros(4, 144), Type.Q4_K, "expected torch.uint8"),
    ],
)
def test_bad_blocks_are_refused(blocks, kind, message):
    with pytest.raises((ValueError, TypeError), match=message):
        QuantWeight.from_blocks(blocks, kind)
