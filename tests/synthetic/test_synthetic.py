from collections import Counter

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from gguf.quants import dequantize

from tritonkern.files.model_file import open_model
from tritonkern.synthetic.model import synthetic_model, write_gguf
from tritonkern.synthetic.presets import PRESETS
from tritonkern.text.tokenizer import load_tokenizer


def test_nemotron_super_has_the_published_size():
    tensors = synthetic_model("nemotron-super").tensors.values()
    with_head = synthetic_model("nemotron-super", mtp=True).tensors.values()
    billions = [round(sum(np.prod(info.shape) for info in model) / 1e9, 2) for model in (tensors, with_head)]
    assert billions == [120.67, 123.61]
    assert round(sum(info.nbytes for info in tensors) / 2**30, 1) == 80.1
    down = Counter(info.ggml_type.name for info in tensors if "ffn_down_exps" in info.name)
    assert down == {"Q8_0": 20, "Q5_0": 20}


@pytest.mark.parametrize(("mtp", "tensors", "blocks"), [(None, 866, 65), (False, 851, 64)])
def test_qwen_27b_has_the_published_tensors(mtp, tensors, blocks):
    model = synthetic_model("qwen-27b", mtp=mtp)
    assert (len(model.tensors), model.metadata["qwen35.block_count"]) == (tensors, blocks)


def test_layers_keeps_the_first():
    model = synthetic_model("nemotron-tiny", layers=4)
    assert model.metadata["nemotron_h_moe.attention.head_count_kv"] == [0, 0, 0, 2]
    assert {name.split(".")[1] for name in model.tensors if name.startswith("blk.")} == set("0123")


def test_weights_follow_the_seed_and_not_the_order(device):
    first, again, other = (synthetic_model("nemotron-tiny", layers=2, seed=seed) for seed in (1, 1, 2))
    weights = {name: first.read(name, device) for name in first.tensors}
    for name in reversed(weights):
        assert weights[name].device == device
        assert torch.equal(again.read(name, device), weights[name])
        assert not torch.equal(other.read(name, device), weights[name])
    assert not torch.equal(weights["blk.1.ffn_latent_up.weight"], weights["blk.1.ffn_latent_down.weight"])


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.endswith("tiny")])
def test_a_written_model_is_the_same_model(preset, tmp_path):
    model = synthetic_model(preset)
    write_gguf(model, tmp_path / "model.gguf")
    written = open_model(tmp_path / "model.gguf")
    assert (written.metadata, written.tensors) == (model.metadata, model.tensors)
    for tensor in GGUFReader(tmp_path / "model.gguf").tensors:
        assert tensor.data.tobytes() == model.read(tensor.name, "cpu").numpy().tobytes()
        values = dequantize(tensor.data, tensor.tensor_type)
        if tensor.tensor_type.name != "F32":
            assert 0.7 < values.std() * values.shape[-1] ** 0.5 < 1.4
        if tensor.name.endswith("ssm_a"):
            assert (values < 0).all()


def test_the_toy_tokenizer_spells_any_text():
    tokenizer = load_tokenizer(synthetic_model("llama-tiny").metadata)
    assert tokenizer.encode("é ab") == [*"é ".encode(), 256]
    assert tokenizer.encode_chat([{"role": "user", "content": "hi"}]) == [*b"user: hi", 999, *b"assistant: "]
    assert tokenizer.stop_tokens == {999}


@pytest.mark.parametrize("arguments", [{"preset": "absent"}, {"layers": 0}, {"layers": 4}, {"mtp": True}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match="llama-tiny"):
        synthetic_model(**{"preset": "llama-tiny", **arguments})


def test_writing_replaces_neither_its_source_nor_another_kind_of_file(tmp_path):
    write_gguf(synthetic_model("llama-tiny", 1), source := tmp_path / "model.gguf")
    (notes := tmp_path / "notes").write_text("mine")
    for path in source, notes:
        before = path.read_bytes()
        with pytest.raises(FileExistsError, match=path.name):
            write_gguf(open_model(source), path)
        assert path.read_bytes() == before
