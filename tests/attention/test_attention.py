import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tritonkern.attention.ops import attend, attention
from tritonkern.attention.tiles import AttentionTile
from tritonkern.ref import attention as reference
from tritonkern.ref.accuracy import TOLERANCES, relative_error


def case(device, starts, length, heads, kv_heads, head_dim, dtype=torch.bfloat16):
    """q is a slice of a wider tensor, slots are reversed, and the cache is NaN wherever nothing was stored."""
    batch, capacity = len(starts), max(starts) + length + 3
    wide = torch.randn(batch, length, heads * head_dim + 32, device=device).to(dtype)
    q = wide[..., 16:-16].unflatten(2, (heads, head_dim))
    keys, values = torch.full((2, batch + 1, kv_heads, capacity, head_dim), torch.nan, dtype=dtype, device=device)
    slots = torch.arange(batch, 0, -1, device=device)
    for slot, start in zip(slots.tolist(), starts, strict=True):
        keys[slot, :, : start + length].normal_()
        values[slot, :, : start + length].normal_()
    return q, keys.clone(), values.clone(), slots, torch.tensor(starts, device=device), head_dim**-0.5


def assert_close(arguments, decoding):
    q, keys, values, *rest = arguments
    expected = reference.attention(q.double(), keys.double(), values.double(), *rest)
    out = attention(*arguments, decoding)
    assert relative_error(out.flatten(2), expected.flatten(2), per_row=True) < TOLERANCES["elementwise"][q.dtype]


def test_reference_is_the_textbook_formula():
    q, keys, values, slots, starts, scale = case("cpu", [5], 300, 4, 2, 8, torch.float64)
    k, v = (cache[1, :, :305].repeat_interleave(2, 0) for cache in (keys, values))
    scores = torch.einsum("thd,hsd->hts", q[0], k) * scale + torch.full((300, 305), -torch.inf).triu(6)
    expected = torch.einsum("hts,hsd->thd", scores.softmax(-1), v)
    assert relative_error(reference.attention(q, keys, values, slots, starts, scale)[0], expected) < 1e-12


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype"),
    [(9, 3, 64, torch.bfloat16), (16, 1, 128, torch.bfloat16), (2, 2, 256, torch.float16), (6, 1, 41, torch.bfloat16)],
)
def test_head_shapes(device, decoding, heads, kv_heads, head_dim, dtype):
    assert_close(case(device, [150, 0], 3 if decoding else 23, heads, kv_heads, head_dim, dtype), decoding)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=2), st.integers(1, 70), st.booleans())
def test_any_position_and_length(device, starts, length, decoding):
    assert_close(case(device, starts, length % 9 + 1 if decoding else length, 2, 1, 64), decoding)


def test_large_scores_stay_finite(device):
    q, *rest = case(device, [100], 2, 2, 1, 64)
    for decoding in (False, True):
        assert_close((q * 1e4, *rest), decoding)


# NumPy's matmul rounds by a row's index in the tile, so the interpreter can show this only where a token fills one.
@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 1), pytest.param(9, 3, marks=pytest.mark.large)])
def test_decoding_is_batch_invariant(device, heads, kv_heads):
    """The tokens straddle a block of keys, so the later ones use a split that the first does not."""
    q, keys, values, slots, starts, scale = case(device, [62, 510], 5, heads, kv_heads, 64)
    together = attention(q, keys, values, slots, starts, scale, True)
    for row, token in [(0, 0), (0, 1), (0, 4), (1, 1), (1, 2)]:
        one = slice(row, row + 1)
        alone = attention(q[one, token, None], keys, values, slots[one].clone(), starts[one] + token, scale, True)
        assert torch.equal(alone[0, 0], together[row, token])


@pytest.mark.parametrize("later", [-1.0, torch.nan])
def test_a_later_token_s_value_is_never_multiplied(device, later):
    """Equal weights and values that cancel leave only the rounding error, which on gfx11 a product of -0 changes."""
    q, keys, values, slots, starts, scale = case(device, [6, 62], 4, 2, 1, 64)
    q.zero_()
    for slot, start in zip(slots.tolist(), starts.tolist(), strict=True):
        values[slot, :, : start - 1] = 0
        values[slot, :, start] = -values[slot, :, start - 1]
        values[slot, :, start + 1 :] = later
    together = attention(q, keys, values, slots, starts, scale, True)
    assert torch.equal(together[:, :1], attention(q[:, :1], keys, values, slots, starts, scale, True))


def test_the_frugal_loop_gives_the_same_bits(device):
    arguments, tile = case(device, [150, 0], 23, 2, 1, 64), AttentionTile(32, 16, 1, 4, 1)
    assert torch.equal(attend(*arguments, None, tile), attend(*arguments, None, tile._replace(save_registers=True)))


def test_padding_is_not_read(device):
    q, keys, values, slots, starts, scale = case(device, [150, 0], 5, 2, 1, 64)
    padded = torch.cat([q, torch.full_like(q, torch.nan).repeat(1, 20, 1, 1)], 1)
    out = attention(padded, keys, values, slots, starts, scale, False, torch.full_like(starts, 5))
    assert torch.equal(out[:, :5], attention(q, keys, values, slots, starts, scale))


def quantized(arguments):
    """The arguments with a q8_0 cache, and its scales, which are NaN wherever nothing was stored."""
    q, keys, values, *rest = arguments
    (keys, key_scales), (values, value_scales) = map(reference.quantize, (keys, values))
    return (q, keys, values, *rest), torch.stack([key_scales, value_scales], 3)


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "size"), [(16, 1, 128, 1e30), (2, 2, 256, 1e-30), (6, 1, 72, 1), (16, 1, 16, 1)]
)
def test_a_q8_0_cache(device, decoding, heads, kv_heads, head_dim, size):
    q, keys, values, *rest = case(device, [150, 0], 3 if decoding else 23, heads, kv_heads, head_dim)
    uneven = 0.7 ** (torch.arange(head_dim, device=device) // 32)
    (q, keys, values, *rest), scales = quantized((q, keys * uneven, values * uneven.flip(0) * size, *rest))
    expected = reference.attention(q.double(), *reference.read_cache(keys, values, scales.double()), *rest)
    out = attention(q, keys, values, *rest, decoding, scales=scales)
    assert relative_error(out.flatten(2), expected.flatten(2), per_row=True) < TOLERANCES["elementwise"][q.dtype]


def test_decoding_from_q8_0_is_batch_invariant(device):
    (q, keys, values, slots, starts, scale), scales = quantized(case(device, [62, 510], 5, 16, 1, 128))
    together = attention(q, keys, values, slots, starts, scale, True, scales=scales)
    for row, token in [(0, 0), (0, 4), (1, 1), (1, 2)]:
        one = slice(row, row + 1)
        places = slots[one].clone(), starts[one] + token
        alone = attention(q[one, token, None], keys, values, *places, scale, True, scales=scales)
        assert torch.equal(alone[0, 0], together[row, token])


def test_no_tokens(device):
    assert attention(*case(device, [4], 0, 2, 1, 64)).shape == (1, 0, 2, 64)


@pytest.mark.large
@pytest.mark.parametrize(("start", "length", "decoding"), [(0, 5000, False), (30000, 300, False), (100000, 4, True)])
def test_long_contexts(device, start, length, decoding):
    assert_close(case(device, [start], length, 16, 1, 128), decoding)


@pytest.mark.large
def test_slot_past_32_bit_offsets(device):
    q, keys, _, _, starts, scale = case(device, [200], 3, 16, 1, 128)
    pool = torch.empty((1 << 24) // 1024 + 2, 1, 1024, 128, dtype=q.dtype, device=device)
    pool[-1, :, :206] = keys[1]
    far, near = torch.tensor([len(pool) - 1], device=device), torch.tensor([1], device=device)
    for decoding in (False, True):
        expected = attention(q, keys, keys, near, starts, scale, decoding)
        assert torch.equal(attention(q, pool, pool, far, starts, scale, decoding), expected)


def test_bad_arguments(device):
    q, keys, values, slots, starts, scale = case(device, [4], 2, 4, 2, 64)
    with pytest.raises(ValueError, match="3 heads"):
        attention(q[:, :, :3], keys, values, slots, starts, scale)
    with pytest.raises(ValueError, match="keys has strides"):
        attention(q, keys[:, :, :6], values[:, :, :6], slots, starts, scale)
    with pytest.raises(TypeError, match="q has dtype"):
        attention(q.float(), keys.float(), values.float(), slots, starts, scale)
    codes, scales = quantized((q, keys, values, slots, starts, scale))
    with pytest.raises(TypeError, match="int8 with scales"):
        attention(*codes)
    with pytest.raises(TypeError, match="scales has dtype"):
        attention(*codes, scales=scales.half())
    with pytest.raises(ValueError, match="size 512"):
        attention(*case(device, [0], 1, 1, 1, 512))
