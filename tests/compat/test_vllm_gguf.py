import gc
from types import SimpleNamespace

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tritonkern.compat import vllm_gguf as ops
from tritonkern.ref import matmul as reference
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.ref.quant import dequantize
from tritonkern.synthetic.weights import random_blocks

TYPE, ROWS, COLUMNS = int(Type.Q4_K), 40, 256
LIMIT = TOLERANCES["matmul"][torch.float16]


@pytest.fixture
def blocks(device):
    return random_blocks(TYPE, (3, ROWS, COLUMNS)).to(device)


def test_a_prepared_weight_passes_for_the_raw_one(device, blocks):
    x = torch.randn(5, COLUMNS).to(device, torch.float16)
    W = torch.nn.Parameter(ops.prepare(blocks[0], TYPE), requires_grad=False)
    gc.collect()
    assert W.shape == blocks[0].shape
    expected = reference.matmul(x.double(), (blocks[0], TYPE))
    for product in ops.ggml_mul_mat_a8, ops.ggml_mul_mat_vec_a8:
        assert relative_error(product(W.data, x, TYPE, ROWS), expected, per_row=True) < LIMIT


def test_a_prepared_weight_is_freed_with_its_stand_in(blocks):
    gc.collect()
    before = len(ops._prepared)
    W = ops.prepare(blocks, TYPE)
    assert len(ops._prepared) == before + 1
    del W
    assert len(ops._prepared) == before


def test_dequantize_as_the_embedding_calls_it(blocks):
    """It gathers raw rows, and gives m and n the other way round."""
    out = ops.ggml_dequantize(blocks[0], TYPE, COLUMNS, ROWS, None)
    assert torch.equal(out, dequantize(blocks[0], TYPE).half().view(COLUMNS, ROWS))
    assert ops.ggml_dequantize(blocks[0, :0], TYPE, COLUMNS, 0, torch.float32).shape == (COLUMNS, 0)


def aligned(ids, block):
    """Slots sorted by expert, each expert padded to whole blocks, and then a tail that is not in use."""
    order, experts = [], []
    for expert in ids.unique().tolist():
        slots = (ids.flatten() == expert).nonzero()[:, 0].tolist()
        order += slots + [ids.numel()] * (-len(slots) % block)
        experts += [expert] * (len(order) // block - len(experts))
    parts = order + [0] * (block + 1), [*experts, 1, 1], [len(order)]
    return [torch.tensor(part, dtype=torch.int32, device=ids.device) for part in parts]


@pytest.mark.parametrize("kernels", [True, False], ids=["kernel", "reference"])
@pytest.mark.parametrize("top", [2, 1], ids=["up", "down"])
def test_both_moe_forms(request, device, blocks, top, kernels):
    if not kernels:
        request.getfixturevalue("references")
    ids = torch.tensor([[2, 0], [0, 1], [0, -1], [0, 2], [2, 0]], dtype=torch.int32, device=device)
    tokens, W = ids.numel() // top, ops.prepare(blocks, TYPE)
    x = torch.randn(tokens, COLUMNS).to(device, torch.float16)
    expected = reference.moe_matmul(x.double(), (blocks, TYPE), ids.view(tokens, top)).flatten(0, 1)
    out = ops.ggml_moe_a8(x, W, *aligned(ids, ops.ggml_moe_get_block_size(TYPE)), TYPE, ROWS, top, tokens)
    assert relative_error(out, expected, per_row=True) < LIMIT
    assert torch.equal(ops.ggml_moe_a8_vec(x, W, ids, top, TYPE, ROWS, tokens), out)


def test_mismatches_are_refused(device, blocks):
    W, x = ops.prepare(blocks[0], TYPE), torch.ones(2, COLUMNS, device=device)
    for weight, quant_type, row, message in [
        (W[:8], TYPE, 8, "copy or a slice"),
        (W.contiguous(), TYPE, ROWS, "copy or a slice"),
        (W, int(Type.Q4_0), ROWS, "but W is Q4_K"),
        (W, TYPE, ROWS - 1, "row is 39"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.ggml_mul_mat_a8(weight, x, quant_type, row)
    ids = torch.zeros(2, 1, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="one for every 4"):
        ops.ggml_moe_a8(x, ops.prepare(blocks, TYPE), *aligned(ids, 32), TYPE, ROWS, 1, 2)


def layer_of(name, blocks, quant_type, shard_types=(), **attributes):
    """A layer with the attributes that the plugin's have after loading."""
    layer, weight = torch.nn.Module(), torch.nn.Parameter(blocks, requires_grad=False)
    vars(weight).update(attributes)
    layer.register_parameter(name, weight)
    setattr(layer, f"{name}_type", SimpleNamespace(weight_type=quant_type, shard_weight_type=dict(shard_types)))
    return layer


def test_a_prepared_weight_replaces_a_layers_own(device, blocks):
    layer, x = layer_of("qweight", blocks[0], TYPE, shard_id=[0]), torch.randn(2, COLUMNS).to(device, torch.float16)
    layer.qweight = ops.prepare(layer.qweight, TYPE)
    expected = reference.matmul(x.double(), (blocks[0], TYPE))
    assert layer.qweight.shard_id == [0]
    assert relative_error(ops.ggml_mul_mat_a8(layer.qweight, x, TYPE, ROWS), expected, per_row=True) < LIMIT


def test_a_fused_layer_of_mixed_types(device):
    """Q4_0 and Q4_K have rows of the same length, so only the layer's record tells them apart."""
    types = {"q": TYPE, "k": int(Type.Q4_0), "v": int(Type.Q6_K)}
    shards = [(random_blocks(each, (16, COLUMNS)).to(device), each) for each in types.values()]
    padded = torch.cat([torch.nn.functional.pad(blocks, (0, 210 - blocks.shape[1])) for blocks, _ in shards])
    spans = {"v": (32, 48, 210), "q": (0, 16, 144), "k": (16, 32, 144)}
    layer = layer_of("qweight", padded, types["v"], types, shard_id=list(spans), shard_offset_map=spans)
    for _ in range(2):
        ops.prepare_layer(layer)
    W, quant_type, x = layer.qweight, layer.qweight_type.weight_type, torch.randn(2, COLUMNS).to(device, torch.float16)
    assert (W.shard_id, W.shape, quant_type) == ([], (48, 144), TYPE)
    expected = torch.cat([reference.matmul(x.double(), shard) for shard in shards], 1)
    assert relative_error(ops.ggml_mul_mat_a8(W, x, quant_type, 48), expected, per_row=True) < LIMIT
    weights = torch.cat([dequantize(*shard) for shard in shards]).half()
    assert torch.equal(ops.ggml_dequantize(W, quant_type, 48, COLUMNS, None), weights)


def test_experts_are_prepared_and_floats_left_alone(blocks):
    experts, floats = layer_of("w2_qweight", blocks, TYPE), layer_of("qweight", torch.ones(2, 2), int(Type.F32))
    ops.prepare_layer(experts)
    ops.prepare_layer(floats)
    assert (experts.w2_qweight.dtype, experts.w2_qweight.shape) == (torch.int32, blocks.shape)
    assert torch.equal(floats.qweight, torch.ones(2, 2))


def test_moe_sum(device):
    parts = torch.arange(12.0, device=device).view(2, 3, 2)
    ops.moe_sum(parts, out := torch.empty(2, 2, device=device))
    assert out.tolist() == [[6, 9], [24, 27]]
    with pytest.raises(ValueError, match="output has shape"):
        ops.moe_sum(parts, out[:1])
