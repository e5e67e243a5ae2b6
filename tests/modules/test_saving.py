import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from tests.disks import full_disk
from tests.modules.test_layers import Block
from tritonkern.modules import QuantLinear, load_quantized, quantize_, save_quantized
from tritonkern.runtime.errors import ModelFileError, UnsupportedError

pytestmark = pytest.mark.usefixtures("references")


def network(width=64):
    """Layers 0 and 2 share a weight, and the norm has two names."""
    norm = nn.LayerNorm(width)
    model = nn.Sequential(nn.Linear(width, width), norm, nn.Linear(width, width), norm, nn.Linear(width, 5))
    model[2].weight = model[0].weight
    return model


@pytest.fixture
def saved(tmp_path, device):
    model = quantize_(network().to(device), "Q4_0", lambda name, _: name != "4")
    model[1].weight.data.normal_()
    save_quantized(model, tmp_path / "model.safetensors")
    return model, tmp_path / "model.safetensors"


@pytest.mark.parametrize("start", ["floats", "meta", "quantized"])
@torch.no_grad()
def test_round_trip(saved, device, start):
    (model, path), x = saved, torch.randn(3, 64).to(device)
    with torch.device("meta" if start == "meta" else device):
        fresh = network()
    if start == "quantized":
        quantize_(fresh, "Q8_0", lambda name, _: name != "4")
    assert torch.equal(load_quantized(fresh, path).to(device)(x), model(x))
    assert fresh[0].weight is fresh[2].weight and type(fresh[4]) is nn.Linear


def test_experts_embeddings_and_a_bare_layer(tmp_path, device):
    model, ids, path = Block().to(device), torch.tensor([[0, 2]], device=device), tmp_path / "model.safetensors"
    save_quantized(model, path)
    assert torch.equal(load_quantized(Block(7).to(device), path)(ids), model(ids))
    save_quantized(model.linear, path)
    layer = load_quantized(nn.Linear(64, 32, device=device), path)
    assert type(layer) is QuantLinear and torch.equal(layer.weight.dequantize(), model.linear.weight.dequantize())


def test_the_file_holds_gguf_blocks_once(saved):
    model, path = saved
    state = load_file(path)
    weights = gguf.dequantize(
        state["0.weight.blocks"].numpy(), gguf.GGMLQuantizationType(int(state["0.weight.ggml_type"]))
    )
    assert torch.equal(torch.tensor(weights), model[0].weight.dequantize().cpu())
    assert not {"2.weight.blocks", "3.weight"} & state.keys()


@pytest.mark.parametrize(
    ("metadata", "tensors", "error", "message"),
    [
        ({"tritonkern.version": "2"}, {}, UnsupportedError, "format version 2"),
        ({"tritonkern.version": None}, {}, ModelFileError, "not written by save_quantized"),
        ({"tritonkern.aliases": "[1]"}, {}, ModelFileError, "damaged"),
        ({}, {"4.bias": None}, ModelFileError, "lacks 1 tensors, such as 4.bias"),
        ({}, {"9.bias": torch.ones(1)}, ModelFileError, "surplus of 1 tensors, such as 9.bias"),
        ({}, {"4.bias": torch.ones(6)}, ModelFileError, "4.bias has shape"),
        ({}, {"0.weight.ggml_type": torch.tensor(12)}, ModelFileError, "Q4_K, whose blocks"),
    ],
)
def test_a_bad_file_leaves_the_model_alone(saved, tmp_path, metadata, tensors, error, message):
    def changed(entries, changes):
        return {name: value for name, value in (entries | changes).items() if value is not None}

    with safe_open(saved[1], "pt") as file:
        save_file(changed(load_file(saved[1]), tensors), tmp_path / "bad", changed(file.metadata(), metadata))
    model = network()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(error, match=message):
        load_quantized(model, tmp_path / "bad")
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_a_truncated_or_missing_file_is_named(saved, tmp_path):
    (tmp_path / "short").write_bytes(saved[1].read_bytes()[:-9])
    for name in "short", "absent":
        with pytest.raises(ModelFileError, match=f"cannot read .*{name}"):
            load_quantized(network(), tmp_path / name)


def test_a_model_from_the_meta_device_owns_its_tensors(saved):
    (model, path), x = saved, torch.randn(3, 64)
    with torch.device("meta"):
        fresh = network()
    load_quantized(fresh, path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    with torch.no_grad():
        assert torch.equal(fresh(x), model.cpu()(x))


def test_a_failed_save_leaves_the_old_file(saved):
    model, path = saved
    before = path.read_bytes()
    with pytest.raises(OSError, match=r"cannot write .*model\.safetensors"), full_disk(1000):
        save_quantized(model, path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_saving_keeps_the_float_model_and_follows_the_umask(saved, tmp_path):
    save_file({"weight": torch.ones(2)}, floats := tmp_path / "floats.safetensors")
    with pytest.raises(FileExistsError, match="no file of save_quantized"):
        save_quantized(saved[0], floats)
    assert list(load_file(floats)) == ["weight"]
    (tmp_path / "plain").touch()
    assert saved[1].stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_save_pretrained_is_refused_once_any_part_is_quantized(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model, floats = (transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)) for _ in range(2))
    quantize_(model.model.layers[0].mlp, "Q8_0")
    with pytest.raises(UnsupportedError, match="save_quantized"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    floats.save_pretrained(tmp_path)
    assert torch.equal(transformers.LlamaForCausalLM.from_pretrained(tmp_path).lm_head.weight, floats.lm_head.weight)
