import gc

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tritonkern.compat import vllm_gguf as ops
from tritonkern.ref import matmul as reference
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.ref.quant import dequantize
from tritonkern.timing.weights import random_blocks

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
