import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants

from tritonkern.attention.rope import HeadNorm, Rope, rope_and_store
from tritonkern.ref import attention as reference
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.ref.norms import rms_norm


def test_reference_is_a_complex_rotation():
    x, frequencies = torch.randn(1, 3, 2, 10, dtype=torch.float64), torch.tensor([1, 0.5, 0.25])
    turns = torch.polar(torch.ones(()).double(), (torch.arange(7, 10)[:, None, None] * frequencies).double())
    pairs = reference.rope(x, torch.tensor([7]), frequencies, True)
    assert torch.allclose(
        torch.complex(pairs[..., 0:6:2], pairs[..., 1:6:2]), (x[..., 0:6:2] + 1j * x[..., 1:6:2]) * turns
    )
    halves = reference.rope(x, torch.tensor([7]), frequencies, False)
    assert torch.allclose(torch.complex(halves[..., :3], halves[..., 3:6]), (x[..., :3] + 1j * x[..., 3:6]) * turns)
    assert torch.equal(pairs[..., 6:], x[..., 6:])


@pytest.mark.parametrize(
    ("head_dim", "pairs", "interleaved", "dtype"),
    [
        (64, 32, True, torch.bfloat16),
        (256, 32, False, torch.bfloat16),
        (80, 20, True, torch.float32),
        (41, 15, False, torch.float32),
        (128, 0, False, torch.bfloat16),
    ],
)
def test_rotates_and_stores(device, head_dim, pairs, interleaved, dtype):
    q, k, v = torch.randn(2, 3, 15, head_dim, device=device).to(dtype).split([9, 3, 3], 2)
    cache = torch.zeros(2, 3, 3, 5003, head_dim, dtype=dtype, device=device)
    slots, starts = torch.tensor([2, 0], device=device), torch.tensor([0, 5000], device=device)
    rope = Rope(torch.logspace(0, -4, pairs, device=device), interleaved) if pairs else None

    rotated_q = rope_and_store(q, k, v, *cache, slots, starts, rope)

    expected_q, expected_k = (reference.rope(x.double(), starts, *rope) if rope else x for x in (q, k))
    stored = torch.stack([cache[:, 2, :, :3], cache[:, 0, :, 5000:]], 1).transpose(2, 3)
    assert relative_error(rotated_q, expected_q, per_row=True) < TOLERANCES["elementwise"][dtype]
    assert relative_error(stored[0], expected_k, per_row=True) < TOLERANCES["elementwise"][dtype]
    assert torch.equal(stored[1], v)
    assert cache.count_nonzero() == stored.count_nonzero()


@pytest.mark.parametrize(("head_dim", "pairs"), [(256, 32), (41, 0)])
def test_float32_heads_are_normalised_and_rounded_once(device, head_dim, pairs):
    q, k, v = (5 * torch.randn(1, 3, 15, head_dim, device=device)).split([9, 3, 3], 2)
    cache = torch.zeros(2, 1, 3, 73, head_dim, dtype=torch.bfloat16, device=device)
    slots, starts = torch.tensor([0, 70], device=device).split(1)
    rope = Rope(torch.logspace(0, -4, pairs, device=device), False) if pairs else None
    norm = HeadNorm(torch.randn(2, head_dim, device=device), 0.5)

    rotated_q = rope_and_store(q, k, v, *cache, slots, starts, rope, norm)

    for out, x, gain in zip((rotated_q, cache[0, :, :, 70:].transpose(1, 2)), (q, k), norm.gains, strict=True):
        expected = rms_norm(x.double(), gain, 0.5)
        expected = reference.rope(expected, starts, *rope) if rope else expected
        assert relative_error(out, expected, per_row=True) < TOLERANCES["elementwise"][torch.bfloat16]
    assert torch.equal(cache[1, :, :, 70:].transpose(1, 2), v.bfloat16())


def test_the_reference_loses_no_more_than_llama_cpps_q8_0():
    x = torch.randn(1, 1, 200, 128)
    theirs = torch.from_numpy(quants.dequantize(quants.quantize(x.numpy(), Type.Q8_0), Type.Q8_0))
    codes, scales = reference.quantize(x)
    ours, _ = reference.read_cache(codes, codes, torch.stack([scales, scales], 3))
    assert codes.nbytes + scales.nbytes == x.numel() * 34 // 32
    assert relative_error(ours, x) < 1.02 * relative_error(theirs, x)


@pytest.mark.parametrize(("head_dim", "dtype"), [(128, torch.bfloat16), (72, torch.float32), (8, torch.bfloat16)])
def test_stores_q8_0_at_any_magnitude_and_not_past_the_capacity(device, head_dim, dtype):
    sizes = torch.tensor([1e30, 0, 1e-30, 1, 1])[:, None, None]
    q, k, v = (sizes * torch.randn(2, 5, 9, head_dim)).to(device, dtype).split([3, 3, 3], 2)
    slots_and_starts = torch.tensor([2, 0], device=device), torch.tensor([0, 66], device=device)
    codes = torch.ones(2, 2, 3, 3, 70, head_dim, dtype=torch.int8, device=device)
    scales = torch.ones(2, 3, 3, 70, 2, -(-head_dim // 32), dtype=torch.bfloat16, device=device)

    rotated_q = rope_and_store(q, k, v, *codes[0], *slots_and_starts, None, None, scales[0])

    reference.rope_and_store(
        q, k.double(), v.double(), *codes[1], *slots_and_starts, None, False, None, 0, None, scales[1]
    )
    assert torch.equal(rotated_q, q.bfloat16())
    assert torch.equal(*scales) and torch.equal(*codes)
    _, values = reference.read_cache(*codes[0], scales[0], (2, slice(None), slice(5)))
    assert relative_error(values, v[0].transpose(0, 1), per_row=True) < 32**0.5 / 254


def test_never_writes_past_the_capacity(device):
    q, k, v = torch.ones(1, 3, 15, 128, dtype=torch.bfloat16, device=device).split([9, 3, 3], 2)
    cache = torch.zeros(2, 2, 3, 4, 128, dtype=torch.bfloat16, device=device)
    rope_and_store(q, k, v, *cache, torch.tensor([0], device=device), torch.tensor([3], device=device), None)
    assert cache[:, 0, :, 3].all()
    assert cache.sum(dtype=torch.float32) == 2 * 3 * 128


def test_too_many_frequencies(device):
    x, cache, index = (
        torch.ones(1, 1, 1, 8, device=device),
        torch.ones(1, 1, 4, 8, device=device),
        torch.zeros(1).long(),
    )
    with pytest.raises(ValueError, match="5 frequencies"):
        rope_and_store(x, x, x, cache, cache, *[index.to(device)] * 2, Rope(torch.ones(5, device=device), True))
