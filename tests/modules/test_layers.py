import copy
import io
import pickle

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch import nn

from tritonkern.modules import QuantEmbedding, QuantExperts, QuantLinear, quantize_
from tritonkern.quant import QuantWeight, dequantize
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.synthetic.weights import random_blocks

LIMIT = TOLERANCES["matmul"][torch.float32]


def weight(*shape, seed=0, ggml_type=Type.Q4_0, deviation=None):
    return QuantWeight.from_blocks(random_blocks(ggml_type, shape, seed=seed, deviation=deviation), ggml_type)


class Block(nn.Module):
    def __init__(self, seed=0, **options):
        super().__init__()
        self.table = QuantEmbedding(weight(20, 64, seed=seed, **options))
        self.linear = QuantLinear(weight(32, 64, seed=seed + 1, **options), torch.randn(32))
        self.experts = QuantExperts(*(weight(3, 32, 32, seed=seed + index, **options) for index in range(3)))

    def forward(self, ids):
        x = self.linear(self.table(ids[:, 0]))
        return self.experts(x, ids, torch.ones_like(x[:, :2]))

    def expected(self, ids):
        parts = self.table.weight, self.linear.weight, self.experts.up, self.experts.down, self.experts.gate
        table, linear, up, down, gate = (part.dequantize().double() for part in parts)
        x = (table[ids[:, 0]] @ linear.T + self.linear.bias)[:, None, :, None]
        return (down[ids] @ (nn.functional.silu(gate[ids] @ x) * (up[ids] @ x))).sum((1, 3))


@pytest.fixture
def ids(device):
    return torch.tensor([[0, 2], [1, 0], [2, 1]], device=device)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_state_dict(model):
    """The weights that are replaced have another type, and are far too small to bound the new ones."""
    other = Block(9, ggml_type=Type.Q8_0, deviation=1e-4).to(model.linear.weight.device)
    other.load_state_dict(model.state_dict())
    return other


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": through_torch_save,
    "state_dict": through_state_dict,
    "to": lambda model: copy.deepcopy(model).cpu().to(model.linear.weight.device),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_gives_the_same_bits(device, ids, how):
    model = Block().to(device)
    out, other = model(ids), COPIES[how](model)
    assert relative_error(out, model.expected(ids)) < TOLERANCES["block"][torch.float32]
    assert torch.equal(other(ids), out)
    assert other.experts.up.packed.data.data_ptr() != model.experts.up.packed.data.data_ptr()


def test_to_moves_the_weights_and_casts_only_floats(references):
    model = Block()
    blocks = model.linear.weight.packed.to_blocks()
    assert model.bfloat16()(torch.zeros(1, 2, dtype=torch.int64)).dtype == model.linear.weight.dtype == torch.bfloat16
    assert torch.equal(model.state_dict()["linear.weight.blocks"], blocks)
    assert model.to("meta")(torch.zeros(5, 2, dtype=torch.int64, device="meta")).shape == (5, 32)


def test_a_state_dict_that_does_not_fit_is_refused():
    state = Block().state_dict()
    for change, message in [
        ({"linear.weight.ggml_type": torch.tensor(int(Type.Q8_0))}, "linear.weight.blocks has shape"),
        ({"linear.weight.ggml_type": torch.tensor(999)}, "999 is not supported"),
        ({"linear.weight.other": torch.ones(1)}, "Unexpected.*linear.weight.other"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            Block().load_state_dict(state | change)
    del state["experts.gate.blocks"]
    with pytest.raises(RuntimeError, match=r"Missing.*experts.gate.blocks"):
        Block().load_state_dict(state)


def test_modules_compile_whole(references, device, ids):
    model = Block().to(device)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(ids), model(ids))


def test_an_input_that_needs_a_gradient_is_refused():
    with pytest.raises(ValueError, match="needs a gradient"):
        Block().linear(torch.ones(1, 64, requires_grad=True))


def test_code_that_reads_the_weight_still_works(references):
    layer, x = Block().linear, torch.randn(2, 64)
    dense = dequantize(layer.weight.packed)
    assert torch.equal(nn.functional.linear(x, layer.weight, layer.bias), layer(x))
    assert torch.equal(x @ layer.weight.T, x @ dense.T)
    assert torch.equal(torch.cat([layer.weight, x]), torch.cat([dense, x]))
    with pytest.raises(TypeError, match="in place"):
        nn.init.uniform_(layer.weight)


@torch.no_grad()
def test_quantize_converts_layers_in_place(references, device):
    shared, tied, calls = nn.Linear(256, 256), nn.Linear(256, 256, bias=False), []
    tied.weight = shared.weight
    shared.register_forward_hook(lambda *_: calls.append(1))
    sizes = (256, 96), (96, 50), (50, 32), (32, 8)
    model = nn.Sequential(shared, tied, shared, *(nn.Linear(*size) for size in sizes)).to(device)
    dense, x = copy.deepcopy(model), torch.randn(3, 256).to(device)
    with pytest.warns(UserWarning, match="1 layers stay in floats.*: 5$"):
        assert quantize_(model, "Q4_K", lambda name, layer: name != "6") is model
    types = [layer.weight.packed.ggml_type.name if isinstance(layer, QuantLinear) else None for layer in model]
    assert types == ["Q4_K"] * 4 + ["Q5_0", None, None] and tied.weight is shared.weight
    out = model(x)
    assert len(calls) == 2
    for index in range(5):
        dense[index].weight.copy_(model[index].weight.dequantize())
    assert relative_error(out, dense(x)) < LIMIT


@pytest.mark.filterwarnings("ignore:1 layers stay in floats")
@torch.no_grad()
def test_quantize_a_torch_layer_that_has_a_fused_path(references):
    model, x = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval(), torch.randn(2, 5, 64)
    expected = model(x)
    assert 0 < relative_error(quantize_(model, "Q8_0")(x), expected) < 5e-3


def test_quantize_names_a_bad_layer():
    model = nn.ModuleDict({"head": nn.Linear(32, 2)})
    model.head.weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"cannot quantize head.*infinity"):
        quantize_(model, "Q8_0")
