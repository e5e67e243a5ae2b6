import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants

from tests.attention.cases import batch_of, empty_cache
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
    cache, tables = empty_cache(device, [3, 5121], 3, head_dim, dtype)
    batch = batch_of(tables, [0, 5118])
    rope = Rope(torch.logspace(0, -4, pairs, device=device), interleaved) if pairs else None

    rotated_q = rope_and_store(q, k, v, cache, batch, rope)

    expected_q, expected_k = (reference.rope(x.double(), batch.starts, *rope) if rope else x for x in (q, k))
    keys, values = stored(cache, batch, 3)
    assert relative_error(rotated_q, expected_q, per_row=True) < TOLERANCES["elementwise"][dtype]
    assert relative_error(keys, expected_k, per_row=True) < TOLERANCES["elementwise"][dtype]
    assert torch.equal(values, v)
    assert cache.keys.isfinite().sum() == cache.values.isfinite().sum() == v.numel()


def stored(cache, batch, length):
    """The keys and values [batch, length, kv_heads, head_dim] at the batch's positions."""
    pairs = [cache.read(table, start + length, start) for _, table, start in batch.sequences(length)]
    return [torch.stack(each).transpose(1, 2) for each in zip(*pairs, strict=True)]


@pytest.mark.parametrize(("head_dim", "pairs"), [(256, 32), (41, 0)])
def test_float32_heads_are_normalised_and_rounded_once(device, head_dim, pairs):
    q, k, v = (5 * torch.randn(1, 3, 15, head_dim, device=device)).split([9, 3, 3], 2)
    cache, tables = empty_cache(device, [73], 3, head_dim)
    batch, rope = batch_of(tables, [70]), Rope(torch.logspace(0, -4, pairs, device=device), False) if pairs else None
    norm = HeadNorm(torch.randn(2, head_dim, device=device), 0.5)

    rotated_q = rope_and_store(q, k, v, cache, batch, rope, norm)

    keys, values = stored(cache, batch, 3)
    for out, x, gain in zip((rotated_q, keys), (q, k), norm.gains, strict=True):
        expected = rms_norm(x.double(), gain, 0.5)
        expected = reference.rope(expected, batch.starts, *rope) if rope else expected
        assert relative_error(out, expected, per_row=True) < TOLERANCES["elementwise"][torch.bfloat16]
    assert torch.equal(values, v.bfloat16())


@pytest.mark.parametrize("latent", [False, True])
def test_a_padded_ragged_batch_is_as_each_sequence_alone(device, latent):
    starts, lengths, rope = [14, 0, 31], [4, 1, 3], Rope(torch.logspace(0, -2, 8, device=device), False)
    q, k, v = torch.randn(1, 11, 4, 32, device=device).bfloat16().split([2, 1, 1], 2)
    cache, tables = empty_cache(device, [18, 1, 34], 1, 32, page_size=16)
    together, alone = (type(cache)(cache.keys.clone(), None if latent else cache.values.clone()) for _ in range(2))
    batch = batch_of(tables, starts, lengths)
    rotated_q = rope_and_store(q, k, None if latent else v, together, batch, rope)
    for index, ((_, tokens), _, _) in enumerate(batch.sequences(11)):
        one = reference.PagedBatch(tables, batch.slots[index : index + 1], batch.starts[index : index + 1])
        own_q = rope_and_store(q[:, tokens], k[:, tokens], None if latent else v[:, tokens], alone, one, rope)
        assert torch.equal(own_q, rotated_q[:, tokens])
    for ours, theirs in zip(together[: 2 - latent], alone, strict=False):
        assert torch.equal(ours.nan_to_num(), theirs.nan_to_num()) and ours.isfinite().sum() == 8 * 32


def test_the_reference_loses_no_more_than_llama_cpps_q8_0():
    x = torch.randn(256, 1, 128)
    theirs = torch.from_numpy(quants.dequantize(quants.quantize(x.numpy(), Type.Q8_0), Type.Q8_0))
    cache, tables = empty_cache("cpu", [256], 1, 128, quantized=True)
    cache.write(tables[1], 0, x, x)
    assert sum(each[0].nbytes for each in cache) == 2 * 128 * 128 * 34 // 32
    assert relative_error(cache.read(tables[1], 256)[1].transpose(0, 1), x) < 1.02 * relative_error(theirs, x)


@pytest.mark.parametrize(("head_dim", "dtype"), [(128, torch.bfloat16), (72, torch.float32), (8, torch.bfloat16)])
def test_stores_q8_0_at_any_magnitude(device, head_dim, dtype):
    sizes = torch.tensor([1e30, 0, 1e-30, 1, 1])[:, None, None]
    q, k, v = (sizes * torch.randn(2, 5, 9, head_dim)).to(device, dtype).split([3, 3, 3], 2)
    cache, tables = empty_cache(device, [5, 128], 3, head_dim, quantized=True)
    expected, batch = reference.KVPages(*(each.fill_(1).clone() for each in cache)), batch_of(tables, [0, 124])

    rotated_q = rope_and_store(q, k, v, cache, batch, None)

    reference.rope_and_store(q, k.double(), v.double(), *expected, *batch, None, False, None, 0, None)
    assert torch.equal(rotated_q, q.bfloat16())
    assert all(map(torch.equal, cache, expected))
    assert relative_error(cache.read(tables[2], 5)[1], v[0].transpose(0, 1), per_row=True) < 32**0.5 / 254


@pytest.mark.parametrize(("slot", "entries", "tokens"), [(1, 2, 1), (1, 1, 1), (-1, 2, 0)])
def test_writes_nothing_without_a_page(device, slot, entries, tokens):
    q, k, v = torch.ones(1, 3, 15, 128, dtype=torch.bfloat16, device=device).split([9, 3, 3], 2)
    cache, tables = empty_cache(device, [128], 3, 128)
    slots, starts = torch.tensor([slot, 127], device=device).split(1)
    rope_and_store(q, k, v, cache, reference.PagedBatch(tables[:, :entries].contiguous(), slots, starts), None)
    assert cache.keys.nansum(dtype=torch.float32) == cache.values.nansum(dtype=torch.float32) == tokens * 3 * 128


def test_too_many_frequencies(device):
    x, (cache, tables) = torch.ones(1, 1, 1, 8, device=device), empty_cache(device, [1], 1, 8)
    with pytest.raises(ValueError, match="5 frequencies"):
        rope_and_store(x, x, x, cache, batch_of(tables, [0]), Rope(torch.ones(5, device=device), True))
