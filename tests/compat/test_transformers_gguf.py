"""GGUF files that a patched transformers keeps packed, against the same files expanded by the library."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.calls import Calls
from tritonkern.compat.transformers import patch_transformers
from tritonkern.compat.transformers_gguf import PackedEmbedding, PackedLinear
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.ref.quant import dequantize
from tritonkern.synthetic.model import synthetic_model, write_gguf
from tritonkern.synthetic.weights import random_blocks

transformers = pytest.importorskip("transformers")
layers = pytest.importorskip("transformers.integrations.gguf.utils")
pytestmark = pytest.mark.usefixtures("references")
LIMIT = TOLERANCES["matmul"][torch.float32]


@pytest.fixture(autouse=True)
def no_hub_kernels(monkeypatch):
    monkeypatch.setattr("transformers.integrations.gguf.kernels._gguf_kernel", False)
    monkeypatch.setattr("transformers.integrations.gguf.kernels.is_kernels_available", lambda: False)


@pytest.mark.parametrize("preset", ["qwen-tiny", "qwen-moe-tiny"])
def test_a_file_stays_packed(tmp_path, device, preset):
    pytest.importorskip("accelerate")
    has_experts = "moe" in preset
    if has_experts and not hasattr(layers, "GgufExperts"):
        pytest.skip("this transformers has no packed experts")
    write_gguf(synthetic_model(preset, mtp=False), tmp_path / "model.gguf")

    def load():
        options = {"gguf_file": "model.gguf", "attn_implementation": "sdpa", "dtype": torch.float32}
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).to(device)

    def gradient(model):
        return torch.autograd.grad(model(ids, labels=ids).loss, model.model.layers[0].input_layernorm.weight)[0]

    stock, ids = load(), torch.randint(1000, (1, 12)).to(device)
    with patch_transformers():
        model = load()
        assert isinstance(model.lm_head, PackedLinear) and isinstance(model.model.embed_tokens, PackedEmbedding)
        assert any(getattr(layer, "input_permutation", None) is not None for layer in model.modules())
        with torch.no_grad(), Calls() as calls:
            logits = model(ids).logits
        assert calls.names >= {"matmul", "expand"} and ("moe_matmul" in calls.names) == has_experts
        packed_gradient = gradient(model)
    # On a GPU the matmuls round their operands to 16 bits.
    limit = TOLERANCES["block"][torch.bfloat16 if ids.is_cuda else torch.float32]
    assert relative_error(logits, stock(ids).logits.detach()) < limit
    assert relative_error(packed_gradient, gradient(stock)) < LIMIT


@torch.no_grad()
def test_layers_made_before_the_patch_are_repacked_when_called(device):
    blocks, kind = random_blocks(Type.Q4_K, (40, 256)).to(device), int(Type.Q4_K)
    head, table = layers.GgufLinear(256, 40, kind, bias=True), layers.GgufEmbedding(40, 256, kind, torch.float16)
    head.weight = table.weight = torch.nn.Parameter(blocks, requires_grad=False)
    head.bias.data = torch.randn(40).to(device)
    weights, ids = dequantize(blocks, kind), torch.tensor([[3, 39]], device=device)
    with patch_transformers():
        x = table(ids)
        head(x)
    assert torch.equal(x, weights[ids].half()) and head.weight is table.weight
    assert relative_error(head(x), x.double() @ weights.double().T + head.bias) < LIMIT
