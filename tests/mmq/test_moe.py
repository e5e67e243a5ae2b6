import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonkern as tk
from tests.mmq.cases import DTYPES, NAMES, assert_within, check_routed, random_ids, weight
from tritonkern.mmq import routing
from tritonkern.mmq.kernel import launch_matmul
from tritonkern.mmq.prologue import PreparedInput
from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles import Tile
from tritonkern.ref import matmul as ref
from tritonkern.ref.quant import dequantize
from tritonkern.runtime.launch import props_of

large = pytest.mark.large


@given(st.integers(2, 400), st.integers(1, 100), st.sampled_from([8, 32]), st.sampled_from([2, 128]))
def test_routes_are_a_stable_sort_cut_into_tiles(device, assignments, experts, tile, max_programs):
    ids = torch.randint(-2, experts + 2, (assignments, 1), device=device)
    order, table, max_tiles = routing.route(props_of(ids), ids, experts, tile, max_programs)
    bins = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten().cpu()
    assert order.tolist() == bins.argsort(stable=True).tolist()
    ends = [0, *bins.bincount(minlength=experts + 1).cumsum(0).tolist()]
    names = [*range(experts), -1]
    tiles = [[name, begin, ends[i + 1]] for i, name in enumerate(names) for begin in range(ends[i], ends[i + 1], tile)]
    assert table[0] == len(tiles) <= max_tiles
    assert table[1:].view(-1, 3)[: len(tiles)].tolist() == tiles


def test_reference_multiplies_each_assignment_by_its_expert(references):
    w, stored = weight("Q4_K", (3, 20, 256), "cpu")
    x, ids = torch.randn(2, 256), torch.tensor([[2, -1], [0, 3]])
    weights, zeros = dequantize(*stored), torch.zeros(20)
    expected = torch.stack([weights[2] @ x[0], zeros, weights[0] @ x[1], zeros]).view(2, 2, 20)
    torch.testing.assert_close(tk.moe_matmul(x, w, ids), expected)


@pytest.mark.parametrize("stream_k", [None, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_one_token_needs_no_sort(dtype, stream_k, device):
    ids = torch.tensor([[2, -1, 0, 2, 3, torch.iinfo(dtype).max, torch.iinfo(dtype).min]], dtype=dtype, device=device)
    assert routing.route(props_of(ids), ids, 3, 8).order is None
    check_routed("Q4_K", 3, 64, torch.randn(1, 1024, device=device).half(), ids, stream_k=stream_k)


@pytest.mark.parametrize("per_assignment", [False, True])
def test_several_tokens_can_go_unsorted(per_assignment, device):
    x, ids = torch.randn(3, *[2] * per_assignment, 256, device=device).half(), random_ids(3, 3, 2, device) - 1
    (w, stored), out, props = weight("Q4_K", (2, 64, 256), device), x.new_empty(3, 2, 64), props_of(x)
    routes, tile = routing.route(props, ids, 2, 1), Tile(16, 64, 32, 4, 2, 1)
    assert routes.order is None
    launch_matmul(props, PreparedInput(x.view(-1, 256), None, None), w.data, w.ggml_type, out, tile, Split(), routes)
    assert_within(out, ref.moe_matmul(x.double(), stored, ids), torch.float16)


@pytest.mark.parametrize("kind", NAMES)
def test_every_format(kind, device):
    check_routed(kind, 3, 64, torch.randn(2, 256, device=device).half(), torch.tensor([[2], [2]], device=device))


@pytest.mark.parametrize("stream_k", [True, False])
@pytest.mark.parametrize("per_assignment", [True, False])
@pytest.mark.parametrize("tokens", [0, 3, 70])
def test_shared_and_per_assignment_inputs(tokens, per_assignment, stream_k, device):
    x = torch.randn((tokens, 2, 96) if per_assignment else (tokens, 96), device=device).bfloat16()
    check_routed("Q5_0", 5, 70, x, random_ids(tokens, 5, 2, device), stream_k=stream_k)


@pytest.mark.parametrize("tokens", [9, 70])
@pytest.mark.parametrize(("rows", "activations"), [(128, "q8_1"), (5, None)])
def test_int8_and_float32(rows, activations, tokens, device):
    x = torch.randn(tokens, 256, device=device)
    check_routed("Q4_K", 3, rows, x, random_ids(tokens, 3, 2, device), activations=activations)


@pytest.mark.parametrize("tokens", [4, 150])
def test_uneven_routing(tokens, device):
    """One expert takes nearly everything, each token twice, and the last expert gets one token."""
    ids = torch.ones(tokens, 2, dtype=torch.int32, device=device)
    ids[-1, 1] = 6
    check_routed("Q8_0", 7, 64, torch.randn(tokens, 64, device=device).half(), ids)


@pytest.mark.parametrize("top_k", [10, 22])
def test_many_choices(top_k, device):
    check_routed("Q8_0", 24, 64, torch.randn(3, 64, device=device).half(), random_ids(3, 24, top_k, device))


@pytest.mark.parametrize("stream_k", [True, False])
@pytest.mark.parametrize("tokens", [2, 66])
def test_ids_of_no_expert_give_zeros(tokens, stream_k, device):
    x = torch.randn(tokens, 256, device=device).half()
    x[1] = torch.nan
    ids = torch.tensor([[0, -1, 3], [(1 << 32) + 1, -7, 2**31 - 1]], device=device).repeat(tokens // 2, 1)
    out = check_routed("Q4_K", 3, 64, x, ids, stream_k=stream_k)
    assert out.count_nonzero(2).bool().tolist() == ((ids >= 0) & (ids < 3)).tolist()


def block_weights(gated, activation, device, experts=3, width=64, inner=96):
    up, down = weight("Q5_0", (experts, inner, width), device), weight("Q8_0", (experts, width, inner), device)
    gate = weight("Q4_0", (experts, inner, width), device) if gated else (None, None)
    return tk.Experts(up[0], down[0], gate[0], activation), (up[1], down[1], gate[1], activation)


@pytest.mark.parametrize(("gated", "activation"), [(True, "silu"), (False, "relu2"), (False, "silu"), (True, "relu2")])
@pytest.mark.parametrize(("tokens", "dtype"), [(0, DTYPES[0]), (3, DTYPES[0]), (3, DTYPES[1]), (66, DTYPES[2])])
def test_block(gated, activation, tokens, dtype, device):
    experts, stored = block_weights(gated, activation, device, width=128, inner=160)
    x, ids = torch.randn(tokens, 128, device=device).to(dtype), random_ids(tokens, 4, 2, device)
    weights = torch.rand(tokens, 2, device=device)
    assert_within(
        tk.moe_block(x, experts, ids, weights), ref.moe_block(x.double(), *stored, ids, weights), dtype, "moe_block"
    )


def test_block_keeps_hidden_values_that_fp16_cannot_hold(device):
    experts, stored = block_weights(False, "relu2", device, width=128, inner=160)
    x = torch.randn(4, 128, device=device) * torch.tensor([[1e-12], [0], [1e3], [1e12]], device=device)
    ids, weights = random_ids(4, 3, 2, device), torch.rand(4, 2, device=device)
    assert_within(
        tk.moe_block(x, experts, ids, weights), ref.moe_block(x.double(), *stored, ids, weights), x.dtype, "moe_block"
    )


def test_block_reference_is_the_weighted_sum_of_gated_experts(references):
    experts, (up, down, gate, _) = block_weights(True, "silu", "cpu")
    x = torch.randn(64)
    each = [
        dequantize(*down)[e] @ (torch.nn.functional.silu(dequantize(*gate)[e] @ x) * (dequantize(*up)[e] @ x))
        for e in (2, 0)
    ]
    out = tk.moe_block(x[None], experts, torch.tensor([[2, 0]]), torch.tensor([[0.25, 2.0]]))
    torch.testing.assert_close(out[0], 0.25 * each[0] + 2 * each[1])


@pytest.mark.parametrize("stream_k", [None, True])
def test_a_token_s_bits_do_not_depend_on_its_batch(stream_k, device):
    sizes = (12, 1024, 2688) if device.type == "cuda" else (2, 64, 64)
    experts, _ = block_weights(True, "silu", device, *sizes)
    x, ids = torch.randn(64, sizes[1], device=device), random_ids(64, sizes[0], 2, device)
    weights = torch.rand(64, 2, device=device)
    whole = tk.moe_block(x, experts, ids, weights, stream_k=stream_k)
    for count in 1, 9, 17:
        assert torch.equal(
            tk.moe_block(x[-count:], experts, ids[-count:], weights[-count:], stream_k=stream_k), whole[-count:]
        )


@large
@pytest.mark.parametrize("kind", ["Q4_K", "Q5_0", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4", "IQ3_S", "BF16"])
@pytest.mark.parametrize(("experts", "rows", "columns"), [(16, 2048, 768), (4, 1024, 1280)])
def test_experts_with_few_partial_sums_are_right_and_batch_invariant(kind, experts, rows, columns, device):
    x, ids = torch.randn(64, columns, device=device).half(), random_ids(64, experts, 2, device)
    ids[5, 1] = -1
    whole, (w, _) = check_routed(kind, experts, rows, x, ids), weight(kind, (experts, rows, columns), device)
    for count in 1, 8:
        assert torch.equal(tk.moe_matmul(x[:count], w, ids[:count]), whole[:count])


@large
@pytest.mark.parametrize("stream_k", [True, False])
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(8192, 256, 8), (2048, 512, 22), (300, 2050, 8)])
def test_model_sized_routing_is_right_and_repeatable(tokens, experts, top_k, stream_k, device):
    x, ids = torch.randn(tokens, 512, device=device).bfloat16(), random_ids(tokens, experts, top_k, device)
    out = check_routed("Q4_K", experts, 256, x, ids, stream_k=stream_k)
    assert torch.equal(out, tk.moe_matmul(x, weight("Q4_K", (experts, 256, 512), device)[0], ids, stream_k))


@large
@pytest.mark.parametrize("tokens", [2, 70])
def test_experts_more_than_2_to_the_31_bytes_apart(tokens, device):
    ids = torch.tensor([[0, 129]], device=device).repeat(tokens, 1)
    check_routed("Q8_0", 130, 4096, torch.randn(tokens, 4096, device=device).half(), ids)


def test_bad_arguments_are_named(device):
    (w, _), x = weight("Q8_0", (3, 64, 32), device), torch.zeros(2, 32, device=device)
    ids = torch.zeros(2, 2, dtype=torch.int64, device=device)
    for call, message in [
        (lambda: tk.moe_matmul(x, w, ids[:1]), r"expert_ids has shape \[1, 2\]; expected \[2, top_k\]"),
        (lambda: tk.moe_matmul(x[:, None], w, ids), r"expert_ids has shape \[2, 2\]; expected \[2, 1\]"),
        (lambda: tk.moe_matmul(x, w, ids.float()), "expert_ids has dtype"),
        (lambda: tk.moe_matmul(x[0], w, ids), r"expected \[T, K\] or \[T, top_k, K\]"),
        (lambda: tk.matmul(x, w), r"w has shape \[3, 64, 32\]; expected \[N, K\]"),
        (lambda: tk.Experts(w, w), r"down is .*expected shape \[3, 64, 64\]"),
        (lambda: tk.moe_block(x, w, ids, ids.float()), "experts must be an Experts"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
