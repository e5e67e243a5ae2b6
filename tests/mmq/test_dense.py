import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonkern as tk
from tests.mmq.cases import DTYPES, NAMES, QUANTIZED, assert_within, check_dense, weight
from tritonkern.mmq.kernel import launch_matmul
from tritonkern.mmq.prologue import MAX_WIDTH, SEGMENT_COLUMNS, PreparedInput, Rows, prepare
from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles import Tile
from tritonkern.ref import matmul as ref
from tritonkern.ref.formats import format_of
from tritonkern.ref.quant import read_field, write_fields
from tritonkern.runtime.launch import props_of

large = pytest.mark.large
fp16_and_int8 = pytest.mark.parametrize("activations", [None, "q8_1"])
# Both sides of every change of kernel.
TOKENS = [1, 9, 64, 65, *(pytest.param(tokens, marks=large) for tokens in (8, 16, 17, 32, 33, 128, 129, 1023, 1024))]


def test_reference_is_the_product_with_gguf_s_weights(references):
    w, (blocks, _) = weight("Q5_K", (70, 512), "cpu")
    x = torch.randn(2, 3, 512)
    expected = x.double() @ torch.tensor(gguf.quants.dequantize(blocks.numpy(), w.ggml_type)).double().T
    torch.testing.assert_close(tk.matmul(x, w), expected.float())
    assert_within(tk.matmul(x, w, activations="q8_1"), expected, torch.float32, "matmul_q8_1")


@pytest.mark.parametrize("tokens", [3, 65, pytest.param(300, marks=large)])
@pytest.mark.parametrize("kind", NAMES)
def test_every_format(kind, tokens, device):
    columns = {1: 77, 32: 160, 256: 256}[format_of(kind).block_weights] * (3 if device.type == "cuda" else 1)
    check_dense(kind, 72, torch.randn(tokens, columns, device=device).half())


@pytest.mark.parametrize("tokens", [3, pytest.param(300, marks=large)])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_every_format_in_int8(kind, tokens, device):
    columns = {32: 160, 256: 256}[format_of(kind).block_weights] * (3 if device.type == "cuda" else 1)
    check_dense(kind, 72, torch.randn(tokens, columns, device=device), activations="q8_1")


@pytest.mark.parametrize("kind", ["Q2_K", "Q5_K"])
def test_large_minimums_do_not_multiply_the_rounding_of_activations(kind, device):
    """Such an error comes from few sums, so it is far above its average in some row of many."""
    check_dense(kind, 64, torch.randn(300, 256, device=device), activations="q8_1")
    (_, stored), x = weight(kind, (64, 256), "cpu"), torch.randn(3000, 256)
    assert_within(ref.matmul(x, stored, "q8_1"), ref.matmul(x.double(), stored), torch.float32, "matmul_q8_1")


@pytest.mark.parametrize("split", [Split(), Split(split_k=2), Split(split_k=4), Split(stream_k_programs=3)])
@pytest.mark.parametrize("block_k", [32, 128])
@pytest.mark.parametrize(("kind", "columns"), [("Q5_1", 1184), ("Q2_K", 1280)])
def test_programs_that_share_integer_tiles_add_each_offset_once(kind, columns, block_k, split, device):
    """The inputs have a mean, so that offsets matter, and whole codes, so that little else is rounded."""
    (w, stored), x = weight(kind, (64, columns), device), torch.randint(-40, 127, (5, columns), device=device).float()
    x[:, ::32], out, props = 127, x.new_empty(5, 64), props_of(x)
    tile = Tile(
        16, 64, block_k, 4, 1 if props.backend == "hip" and block_k > 32 else 2, 1
    )  # two deep stages spill on AMD
    launch_matmul(props, prepare(Rows(x, None), props, "q8_1"), w.data, w.ggml_type, out, tile, split)
    assert_within(out, ref.matmul(x.double(), stored), torch.float32)


@pytest.mark.parametrize(("rows", "columns"), [(1, 32), (130, 32), (1, 576), (130, 576), (64, 1856), (64, 2688)])
@pytest.mark.parametrize("tokens", [5, 70])
def test_sizes_that_fill_no_tile(rows, columns, tokens, device):
    check_dense("Q5_0", rows, torch.randn(tokens, columns, device=device))


@given(
    st.integers(1, 150),
    st.integers(1, 200),
    st.integers(1, 12),
    st.sampled_from(DTYPES),
    st.sampled_from([True, False]),
)
def test_any_shape(device, tokens, rows, blocks, dtype, stream_k):
    check_dense("Q8_0", rows, torch.randn(tokens, 32 * blocks, device=device).to(dtype), stream_k=stream_k)


@fp16_and_int8
@pytest.mark.parametrize("shape", [(0, 256), (2, 0, 256), (256,), (2, 3, 256)])
def test_leading_dimensions(shape, activations, device):
    out = check_dense("Q4_K", 128, torch.randn(shape, device=device), activations=activations)
    assert out.shape == (*shape[:-1], 128)


@fp16_and_int8
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_block_of_large_activations(dtype, activations, device):
    x = torch.randn(2, 256, device=device)
    x[:, 64:96] = 2100
    check_dense("Q4_K", 128, x.to(dtype), activations=activations)


def test_equal_activations_where_the_minimum_cancels_the_codes(device):
    """As in trained weights, each group is centred, so the rounding of its scale and minimum must not add up."""
    form, (_, (blocks, _)) = format_of("Q4_K"), weight("Q4_K", (128, 256), device)
    fields = {name: read_field(blocks, form, name) for name in form.fields}
    centred = write_fields({**fields, "subminimum": fields["subscale"]}, form)
    x = torch.full((1, 256), 2100.0, device=device)
    expected = ref.matmul(x.double(), (centred, "Q4_K"))
    assert_within(tk.matmul(x, tk.QuantWeight.from_blocks(centred, "Q4_K")), expected, torch.float32)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_of_any_magnitude_and_with_outliers(dtype, tokens, device):
    x = torch.randn(tokens, 256, device=device)
    x[::2, 5] = 1e5
    x[1::2] *= torch.logspace(-30, 29, tokens // 2, device=device)[:, None]
    x[7:8] = 0
    check_dense("Q4_K", 64, x.to(dtype))


def test_the_largest_float_does_not_overflow_its_scaled_row(device):
    x = torch.full((2, 256), torch.finfo(torch.float32).max, device=device)
    x[1] = 2 - 2**-23
    operand = prepare(Rows(x, None), props_of(x), "f16")
    torch.testing.assert_close(
        operand.values.double() * operand.scales.double()[:, None], x.double(), rtol=1e-3, atol=0
    )


def test_rows_of_any_magnitude_in_int8(device):
    x = torch.randn(7, 256, device=device) * torch.logspace(-30, 29, 7, device=device)[:, None]
    check_dense("Q6_K", 128, x, activations="q8_1")


@pytest.mark.parametrize("width", [2 * SEGMENT_COLUMNS + 32, 3 * SEGMENT_COLUMNS])
def test_a_row_quantized_in_segments_equals_one_quantized_whole(width, device):
    """Each row has its largest value elsewhere, and the last two are not finite. Padded, a row is quantized whole."""
    x = torch.randn(6, width, device=device) * torch.tensor([1e-30, 1, 1e30, 0, 1, 1], device=device)[:, None]
    x[0, 3], x[1, SEGMENT_COLUMNS], x[2, -1], x[4, 5], x[5, -1] = -1e-26, -1e4, 1e34, torch.nan, -torch.inf
    segmented = prepare(Rows(x, None), props_of(x), "q8_1")
    whole = prepare(Rows(torch.nn.functional.pad(x, (0, 4 * SEGMENT_COLUMNS - width)), None), props_of(x), "q8_1")
    (scales, means), chunks = segmented.blocks, width // 32
    assert segmented.scales[4:].isnan().all()
    assert torch.equal(segmented.scales[:4], whole.scales[:4])
    assert torch.equal(segmented.values.view(-1, 6, 32)[:, :4], whole.values.view(-1, 6, 32)[:chunks, :4])
    assert torch.equal(scales[:, :4], whole.blocks.scales[:chunks, :4])
    torch.testing.assert_close(means[:, :4], whole.blocks.means[: len(means), :4])


@large
def test_int8_on_a_row_of_several_segments(device):
    check_dense("Q4_K", 64, torch.randn(2, 2 * SEGMENT_COLUMNS + 256, device=device), activations="q8_1")


@pytest.mark.parametrize(("kind", "deviation", "size"), [("Q4_K", 3e-5, 1e3), ("F16", 3e-5, 1e3), ("Q6_K", 1e5, 1e-4)])
def test_weights_beyond_the_normal_range_of_fp16(kind, deviation, size, device):
    check_dense(kind, 64, (size * torch.randn(3, 256, device=device)).half(), deviation)


@fp16_and_int8
def test_a_nan_stays_in_its_row(activations, device):
    x, (w, _) = torch.randn(3, 256, device=device), weight("Q4_K", (128, 256), device)
    x[1, 7] = torch.nan
    assert tk.matmul(x, w, activations=activations).isnan().sum(1).tolist() == [0, 128, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_give_the_bits_of_a_packed_copy(dtype, device):
    w, _ = weight("Q4_K", (64, 256), device)
    wide = torch.randn(600, 600, device=device).to(dtype)
    for view in wide[:256, :5].T, wide[:5, 8:264], wide.flatten()[1:1281].view(5, 256), wide[0, :256].expand(5, 256):
        assert torch.equal(tk.matmul(view, w), tk.matmul(view.clone(memory_format=torch.contiguous_format), w))


@pytest.mark.parametrize("stream_k", [None, True, False])
@pytest.mark.parametrize(
    ("kind", "rows", "columns", "activations"),
    [
        ("Q4_K", 64, 1024, None),
        pytest.param("Q6_K", 4096, 4096, None, marks=large),
        pytest.param("Q5_0", 256, 2688, None, marks=large),
        pytest.param("Q8_0", 17, 4096, None, marks=large),
        pytest.param("Q4_K", 17408, 5120, None, marks=large),
        pytest.param("Q4_K", 5120, 17408, None, marks=large),
        pytest.param("Q6_K", 16480, 4096, None, marks=large),
        pytest.param("Q5_0", 2688, 4128, None, marks=large),
        pytest.param("Q8_0", 1024, 2560, None, marks=large),
        pytest.param("Q8_0", 2048, 4096, None, marks=large),
        pytest.param("Q5_0", 26000, 1056, None, marks=large),
        pytest.param("Q4_K", 1024, 4096, "q8_1", marks=large),
        pytest.param("Q6_K", 1024, 4096, "q8_1", marks=large),
    ],
)
def test_a_row_s_bits_do_not_depend_on_its_batch(kind, rows, columns, activations, stream_k, device):
    w, _ = weight(kind, (rows, columns), device)
    x = torch.randn(64, columns, device=device) * torch.logspace(-3, 3, 64, device=device)[:, None]
    whole = tk.matmul(x, w, stream_k, activations)
    for count in (1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 33) if device.type == "cuda" else (1, 17):
        assert torch.equal(tk.matmul(x[-count:], w, stream_k, activations), whole[-count:])


@large
@pytest.mark.parametrize("kind", NAMES)
def test_every_format_is_batch_invariant_across_tiles(kind, device):
    x = torch.randn(64, 2560, device=device).half()
    whole, (w, _) = check_dense(kind, 2560, x), weight(kind, (2560, 2560), device, None)
    for count in 1, 8:
        assert torch.equal(tk.matmul(x[:count], w), whole[:count])


@pytest.mark.parametrize("sums", [4, 8])
def test_sliced_k_split_k_and_serial_split_k_add_up_in_one_order(sums, device):
    (w, _), x = weight("Q4_K", (64, 1280), device), torch.randn(16, 1280, device=device).half()
    # As in RDNA's own tiles: with fewer rows its dot is no WMMA, and a second stage spills.
    fewest_rows, stages = (16, 1) if props_of(x).family == "rdna" else (8, 2)
    tiles = [Tile(16, rows, 128 * n, n, stages, 1, n) for rows, n in ((fewest_rows, sums), (16, sums // 2), (16, 1))]
    tiles += [tiles[-1]._replace(serial_split_k=serial) for serial in (2, 4)]
    outs = torch.empty(len(tiles), 16, 64, device=device)
    for out, tile in zip(outs, tiles, strict=True):
        split = Split(split_k=sums // (tile.sliced_k * tile.serial_split_k))
        launch_matmul(props_of(x), PreparedInput(x, None, None), w.data, w.ggml_type, out, tile, split)
    assert torch.equal(outs, outs[:1].expand_as(outs))


@large
@pytest.mark.parametrize("tokens", [1, 40, 300, 3000])
@pytest.mark.parametrize("stream_k", [None, True, False])
def test_model_sized_gemms_are_right_and_repeatable(tokens, stream_k, device):
    x = torch.randn(tokens, 5120, device=device).bfloat16()
    out = check_dense("Q4_K", 17408, x, stream_k=stream_k)
    assert torch.equal(out, tk.matmul(x, weight("Q4_K", (17408, 5120), device, None)[0], stream_k))


@large
@pytest.mark.parametrize("tile", [Tile(128, 128, 64, 8, 4, 1), Tile(128, 128, 64, 8, 4, 2), Tile(64, 64, 128, 4, 3, 3)])
def test_programs_that_compete_for_the_matrix_units_keep_their_weights(tile, device):
    """With the second tile and no guard, an H100 and Triton 3.6 get 19 calls in 20 wrong."""
    if props_of(x := torch.randn(127, 5120, device=device).half()).family != "hopper":
        pytest.skip("only wgmma reads its registers late")
    (w, stored), outs = weight("Q4_K", (17408, 5120), device), x.new_empty(50, 127, 17408)
    for out in outs:
        launch_matmul(props_of(x), PreparedInput(x, None, None), w.data, w.ggml_type, out, tile, Split())
    assert_within(outs[0], ref.matmul(x.double(), stored), torch.float16)
    assert torch.equal(outs, outs[:1].expand_as(outs))


@large
def test_offsets_past_2_to_the_31(device):
    x = torch.randn((1 << 23) + 70, 256, device=device, dtype=torch.float16)
    w, stored = weight("Q4_K", (256, 256), device)
    assert_within(tk.matmul(x, w)[-100:], ref.matmul(x[-100:].double(), stored), torch.float16)


def test_bad_arguments_are_named(device):
    (w, _), x = weight("F16", (64, 256), device), torch.zeros(2, 256, device=device)
    too_wide, _ = weight("Q8_0", (1, MAX_WIDTH + 32), device)
    for call, message in [
        (lambda: tk.matmul(x[:, :100], w), r"x has shape \[2, 100\]; expected \[..., 256\]"),
        (lambda: tk.matmul(x.int(), w), "x has dtype torch.int32"),
        (lambda: tk.matmul(x, x), "w must be a QuantWeight"),
        (lambda: tk.matmul(x.to("meta"), w), "x is on meta"),
        (lambda: tk.matmul(x, w, stream_k="on"), "stream_k is 'on'"),
        (lambda: tk.matmul(x, w, activations="q4"), "activations is 'q4'"),
        (lambda: tk.matmul(x, w, activations="q8_1"), "needs quantized weights, not F16"),
        (lambda: tk.matmul(x.clone().requires_grad_(), w), "x needs a gradient"),
        (lambda: tk.matmul(x.new_zeros(MAX_WIDTH + 32), too_wide), "at most 131072"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
