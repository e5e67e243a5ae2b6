import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.attention.cases import case
from tritonkern.attention.ops import attend, attention
from tritonkern.attention.tiles import AttentionTile
from tritonkern.ref import attention as reference
from tritonkern.ref.accuracy import TOLERANCES, relative_error

both = pytest.mark.parametrize("decoding", [False, True])


def assert_close(arguments, decoding, **options):
    out = attention(*arguments, decoding, **options).flatten(2).flatten(0, 1)
    assert relative_error(out, arguments.expected(**options), per_row=True) < TOLERANCES["elementwise"][out.dtype]


def assert_invariant(arguments, tokens, **options):
    together = attention(*arguments, True, **options)
    for row, token in tokens:
        assert torch.equal(attention(*arguments.token(row, token), True, **options)[0, 0], together[row, token])


@pytest.mark.parametrize(("window", "sink"), [(0, -torch.inf), (7, 1.5)])
def test_reference_is_the_textbook_formula(window, sink):
    q, cache, batch, scale = case("cpu", [5], 300, 4, 2, 8, torch.float64, page_size=32)
    k, v = torch.randn(2, 305, 2, 8, dtype=torch.float64)
    cache.write(batch.tables[1], 0, k, v)
    assert torch.equal(cache.values[batch.tables[1, 2], 1, 1, :, 3], v[2 * 32 + 16 + 3, 1])
    hidden = torch.full((300, 305), -torch.inf)
    scores = torch.einsum("thd,shd->hts", q[0], k.repeat_interleave(2, 1)) * scale + hidden.triu(6)
    weights = (scores + hidden.tril(5 - window) if window else scores).exp()
    weights /= weights.sum(-1, keepdim=True) + torch.tensor(sink, dtype=torch.float64).exp()
    sinks = torch.full((4,), sink) if window else None
    out = reference.attention(q, *cache, *batch, scale, False, window, sinks, 8)
    assert relative_error(out[0], torch.einsum("hts,shd->thd", weights, v.repeat_interleave(2, 1))) < 1e-12


@both
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype"),
    [
        (9, 3, 64, torch.bfloat16),
        (16, 1, 128, torch.bfloat16),
        (2, 2, 256, torch.float16),
        (6, 1, 41, torch.bfloat16),
        (2, 1, 512, torch.bfloat16),
    ],
)
def test_head_shapes(device, decoding, heads, kv_heads, head_dim, dtype):
    assert_close(case(device, [150, 0], 3 if decoding else 23, heads, kv_heads, head_dim, dtype), decoding)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=2), st.integers(1, 70), st.booleans())
def test_any_position_and_length(device, starts, length, decoding):
    assert_close(case(device, starts, length % 9 + 1 if decoding else length, 2, 1, 64), decoding)


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 50)), min_size=1, max_size=4))
def test_a_ragged_batch(device, sequences):
    assert_close(case(device, *map(list, zip(*sequences, strict=True)), 3, 1, 64, page_size=16), False)


@both
@pytest.mark.parametrize("window", [0, 1, 70])
def test_windows_and_sinks(device, decoding, window):
    sinks = torch.tensor([-30.0, 0.0, 2.0, 5.0], device=device)
    assert_close(case(device, [190, 0], 5 if decoding else 90, 4, 2, 64), decoding, window=window, sinks=sinks)


@both
def test_pages_before_a_window_are_not_read(device, decoding):
    arguments = case(device, [300], 4, 2, 1, 64)
    expected = attention(*arguments, decoding, 40)
    arguments.batch.tables[1, :2] = -1
    assert torch.equal(attention(*arguments, decoding, 40), expected)


@both
@pytest.mark.parametrize("quantized", [False, True])
def test_a_latent_cache(device, decoding, quantized):
    assert_close(case(device, [40, 0], 3, 5, 1, 576, latent=True, quantized=quantized), decoding, latent_dim=512)


@both
@pytest.mark.parametrize("arch", ["gfx1151", "sm_90"])
def test_each_vendor_s_page_layout(device, tiles_of, arch, decoding):
    with tiles_of(arch):
        arguments = case(device, [70], 3, 2, 1, 32)
        assert_close(arguments, decoding)


def test_large_scores_stay_finite(device):
    arguments = case(device, [100], 2, 2, 1, 64)
    for decoding in (False, True):
        assert_close(arguments._replace(q=arguments.q * 1e4), decoding)


# NumPy's matmul rounds by a row's index in the tile, so the interpreter can show this only where a token fills one.
@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 1), pytest.param(9, 3, marks=pytest.mark.large)])
def test_decoding_is_batch_invariant(device, heads, kv_heads):
    """The tokens straddle a block of keys, so the later ones use a split that the first does not."""
    assert_invariant(case(device, [62, 510], 5, heads, kv_heads, 64), [(0, 0), (0, 1), (0, 4), (1, 1), (1, 2)])


def test_a_window_is_batch_invariant(device):
    """The first token's window reaches into a block that the last one's has left."""
    assert_invariant(case(device, [131], 5, 2, 1, 64), [(0, 0), (0, 2), (0, 4)], window=70)


@pytest.mark.parametrize("later", [-1.0, torch.nan])
def test_a_later_token_s_value_is_never_multiplied(device, later):
    """Equal weights and values that cancel leave only the rounding error, which on gfx11 a product of -0 changes."""
    q, cache, batch, scale = case(device, [6, 62], 4, 2, 1, 64)
    for _, table, start in batch.sequences(4):
        k, v = (each.transpose(0, 1) for each in cache.read(table, start + 4))
        v[: start - 1], v[start], v[start + 1 :] = 0, -v[start - 1], later
        cache.write(table, 0, k, v)
    together = attention(q.zero_(), cache, batch, scale, True)
    assert torch.equal(together[:, :1], attention(q[:, :1], cache, batch, scale, True))


def test_the_frugal_loop_gives_the_same_bits(device):
    arguments, tile = case(device, [150, 0], 23, 2, 1, 64), AttentionTile(32, 16, 1, 4, 1)
    assert torch.equal(attend(*arguments, tile), attend(*arguments, tile._replace(save_registers=True)))


def test_padding_is_not_read(device):
    q, *rest = case(device, [150, 0], [5, 3], 2, 1, 64)
    padded = torch.cat([q, torch.full_like(q, torch.nan).repeat(1, 20, 1, 1)], 1)
    assert torch.equal(attention(padded, *rest)[:, :8], attention(q, *rest))


def test_a_padding_row_and_drafts_past_the_table_stay_in_bounds(device):
    arguments = case(device, [124, 0], 4, 2, 1, 64)
    q, cache, (tables, slots, starts, _), scale = arguments
    batch = reference.PagedBatch(tables[:, :1].contiguous(), slots.where(starts > 0, -1), starts)
    assert torch.equal(
        attention(q.repeat(1, 2, 1, 1), cache, batch, scale, True)[0, :4], attention(*arguments, True)[0]
    )


@both
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "size"), [(16, 1, 128, 1e30), (2, 2, 256, 1e-30), (6, 1, 72, 1), (16, 1, 16, 1)]
)
def test_a_q8_0_cache(device, decoding, heads, kv_heads, head_dim, size):
    uneven = 0.7 ** (torch.arange(head_dim, device=device) // 32)
    shape = 3 if decoding else 23, heads, kv_heads, head_dim
    assert_close(case(device, [150, 0], *shape, sizes=(uneven, uneven.flip(0) * size), quantized=True), decoding)


def test_decoding_from_q8_0_is_batch_invariant(device):
    assert_invariant(case(device, [62, 510], 5, 16, 1, 128, quantized=True), [(0, 0), (0, 4), (1, 1), (1, 2)])


def test_no_tokens(device):
    assert attention(*case(device, [4], 0, 2, 1, 64)).shape == (1, 0, 2, 64)


@pytest.mark.large
@pytest.mark.parametrize(("start", "length", "decoding"), [(0, 5000, False), (30000, 300, False), (100000, 4, True)])
def test_long_contexts(device, start, length, decoding):
    assert_close(case(device, [start], length, 16, 1, 128), decoding)


@pytest.mark.large
def test_pages_past_32_bit_offsets(device):
    near, skipped = case(device, [200], 3, 16, 1, 128), 1 << 17
    pool = reference.KVPages.empty(skipped + len(near.cache.keys), 1, 128, 128, near.q, False, near.cache.value_tokens)
    pool.keys[skipped:], pool.values[skipped:] = near.cache[:2]
    far = near._replace(cache=pool, batch=near.batch._replace(tables=near.batch.tables + skipped))
    for decoding in (False, True):
        assert torch.equal(attention(*far, decoding), attention(*near, decoding))


def test_bad_arguments(device):
    q, cache, batch, scale = case(device, [4], 2, 4, 2, 64)
    with pytest.raises(ValueError, match="3 heads"):
        attention(q[:, :, :3], cache, batch, scale)
    with pytest.raises(ValueError, match="keys has strides"):
        attention(
            q, reference.KVPages(cache.keys[:, :, :16], cache.values[:, :, : 16 // cache.value_tokens]), batch, scale
        )
    with pytest.raises(ValueError, match="pages of 48"):
        attention(*case(device, [4], 2, 4, 2, 64, page_size=48))
    with pytest.raises(TypeError, match="q has dtype"):
        attention(*case(device, [4], 2, 4, 2, 64, torch.float32))
    codes = case(device, [4], 2, 4, 2, 64, quantized=True).cache
    with pytest.raises(TypeError, match="int8 with scales"):
        attention(q, codes._replace(scales=None), batch, scale)
    with pytest.raises(TypeError, match="scales has dtype"):
        attention(q, codes._replace(scales=codes.scales.half()), batch, scale)
    with pytest.raises(ValueError, match="or else a latent_dim"):
        attention(q, cache, batch, scale, latent_dim=32)
    with pytest.raises(ValueError, match="no cu_seqlens"):
        attention(*case(device, [4], [2], 4, 2, 64), decoding=True)
    with pytest.raises(ValueError, match="size 1024"):
        attention(*case(device, [0], 1, 1, 1, 1024))
