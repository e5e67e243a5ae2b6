"""Tiny models, rewritten as ollama's converter would have written them, give the logits of the originals."""

import re
from dataclasses import replace

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.models import TOKENS, edited, floats, load_quickly, resized
from tritonkern.files.model_file import open_model
from tritonkern.model.loading import plan_load
from tritonkern.ref.accuracy import relative_error
from tritonkern.runtime.errors import UnsupportedError
from tritonkern.synthetic.model import write_gguf
from tritonkern.timing.block_check import check_blocks

pytestmark = pytest.mark.usefixtures("references")
TOWERS = {name: floats(0, 0, 4, 1024) for name in ("v.blk.0.attn_q.weight", "v.post_norm.weight", "mm.0.weight")}


def entry(file, name, change=lambda blocks: blocks):
    return file.tensors[name].ggml_type, file.tensors[name].shape, change(file.read(name, "cpu"))


def renamed(file, names):
    """Each pattern in turn is replaced in every tensor's name."""
    add = {}
    for name in file.tensors:
        new = name
        for pattern, replacement in names.items():
            new = re.sub(pattern, replacement, new)
        add[new] = entry(file, name)
    return edited(file, add=add, remove=file.tensors)


def with_single_experts(file, block, module):
    add, remove = {}, [name for name in file.tensors if name.startswith(block) and "_exps" in name]
    for name in remove:
        kind, shape, blocks = entry(file, name)
        for index, expert in enumerate(blocks):
            add[f"{block}{module}.experts.{index}.{name.split('_')[1]}_proj.weight"] = kind, shape[1:], expert
    return edited(file, add=dict(sorted(add.items())), remove=remove)


def less_one(blocks):
    return (blocks.view(torch.float32) - 1).view(torch.uint8)


def qwen35(preset, single_experts=False):
    original = resized(preset, pattern="D*D", ffn=256, keys={"attention.recurrent_layers": [True, False, True, False]})
    names = {
        r"ssm_dt\.bias": "ssm_dt",
        r"blk\.3\.nextn\.eh_proj": "mtp.fc",
        r"blk\.3\.nextn\.enorm": "mtp.pre_fc_norm_embedding",
        r"blk\.3\.nextn\.hnorm": "mtp.pre_fc_norm_hidden",
        r"blk\.3\.nextn\.shared_head_norm": "mtp.norm",
        r"blk\.3\.": "mtp.layers.0.",
    }
    file = renamed(original, names)
    norms = [f"mtp.{name}.weight" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
    keys = {
        "block_count": 3,
        "nextn_predict_layers": None,
        "attention.recurrent_layers": None,
        "attention.head_count_kv": [0, 2, 0],
        "rope.dimension_sections": [11, 11, 10],
        "rope.mrope_interleaved": True,
        "ssm.v_head_reordered": True,
        "vision.block_count": 1,
    }
    if preset == "qwen-moe-tiny":
        keys |= {"feed_forward_length": 0}
    file = edited(file, keys, TOWERS | {name: entry(file, name, less_one) for name in norms})
    return original, with_single_experts(file, "mtp.layers.0.", "mlp") if single_experts else file


def nemotron():
    original = resized("nemotron-tiny", pattern="M*E", mtp=True)
    names = {
        "latent_down": "latent_in",
        "latent_up": "latent_out",
        r"(?<=blk\.2\.exp_probs_b)\.bias": "",
        r"blk\.3\.nextn\.shared_head_norm": "mtp.layers.1.final_layernorm",
        r"blk\.3\.post_attention_norm": "mtp.layers.1.attn_norm",
        r"blk\.3\.(?=ffn|exp)": "mtp.layers.1.",
        r"blk\.3\.(nextn\.)?": "mtp.layers.0.",
    }
    keys = {
        "block_count": 3,
        "nextn_predict_layers": None,
        "moe_latent_size": None,
        "attention.head_count_kv": [0, 2, 0],
        "feed_forward_length": [0, 0, 352],
    }
    return original, with_single_experts(edited(renamed(original, names), keys), "mtp.layers.1.", "mixer")


def omni(original):
    file = edited(original, add=TOWERS | {"a.blk.0.attn_norm.weight": floats(0, 1, 8)})
    metadata = {key.replace(f"{file.architecture}.", "nemotron_h_omni."): value for key, value in file.metadata.items()}
    return original, replace(file, metadata=metadata | {"general.architecture": "nemotron_h_omni"})


def mixtral():
    original = resized("llama-tiny", pattern="*", ffn=512, experts=4, top_k=2)
    swapped = renamed(original, {"_(up|down)_exps": lambda name: "_down_exps" if name[1] == "up" else "_up_exps"})
    return original, edited(swapped, {"expert_feed_forward_length": None})


def llama():
    """Its heads are not width / heads wide, and its biases keep the checkpoint's order."""
    biases = {"blk.0.attn_q.bias": floats(-1, 1, 512), "blk.0.attn_k.bias": floats(-1, 1, 256)}
    original = edited(resized("llama-tiny", pattern="*", head_dim=128), {"rope.dimension_count": 128}, biases)
    add = {
        name: entry(original, name, lambda blocks: blocks.view(-1, 64, 2, 4).transpose(1, 2).flatten())
        for name in biases
    }
    add["blk.0.self_attn.rotary_emb.inv_freq"] = floats(0, 1, 64)
    return original, edited(original, {"attention.head_dim": 128, "rope.dimension_count": 64}, add)


def qwen3_moe():
    original = resized("qwen3-moe-tiny", pattern="*")
    keys = {"expert_feed_forward_length": None, "feed_forward_length": 6144, "norm_top_k_prob": True}
    return original, edited(original, keys)


WITH_HEADS = {
    "qwen35": lambda: qwen35("qwen-tiny"),
    "qwen35moe": lambda: qwen35("qwen-moe-tiny"),
    "qwen35moe-single-experts": lambda: qwen35("qwen-moe-tiny", single_experts=True),
    "nemotron": nemotron,
}
PAIRS = WITH_HEADS | {
    "omni": lambda: omni(resized("nemotron-tiny", pattern="M*E")),
    "omni-dense": lambda: omni(resized("nemotron-h-tiny", pattern="M*-")),
    "mixtral": mixtral,
    "llama": llama,
    "qwen3moe": qwen3_moe,
}


@pytest.fixture
def blob(tmp_path):
    def write(file):
        write_gguf(file, path := tmp_path / f"sha256-{len(list(tmp_path.iterdir())):064x}")
        return path

    return write


def logits(source, device):
    return load_quickly(source, device, mtp=False).logits(TOKENS[:12])


@pytest.mark.parametrize("name", PAIRS)
def test_the_same_logits(device, blob, name):
    original, theirs = PAIRS[name]()
    assert torch.equal(logits(blob(theirs), device), logits(original, device))


@pytest.mark.parametrize("name", WITH_HEADS)
def test_the_same_head(device, blob, name):
    original, theirs = WITH_HEADS[name]()
    file, plan = plan_load(blob(theirs), device, mtp=True)
    assert {info.name: info for info in plan.tensors} == original.tensors
    for each in original.tensors:
        assert torch.equal(file.read(each, device).cpu(), original.read(each, "cpu")), each


def test_stacked_experts_are_read_in_pieces(device, blob):
    original, theirs = nemotron()
    pieces = open_model(blob(theirs)).read_in_chunks("blk.3.ffn_up_exps.weight", device, 5)
    assert torch.equal(torch.cat(list(pieces)).cpu(), original.read("blk.3.ffn_up_exps.weight", "cpu"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"remove": ["mtp.layers.0.mlp.experts.4.up_proj.weight"]}, "no tensor blk.3.ffn_up_exps"),
        ({"add": {"mtp.gate.weight": floats(0, 1, 8)}}, "does not use: 'blk.3.mtp.gate.weight'"),
        ({"add": {"mtp.norm.weight": (Type.F16, (256,), floats(0, 1, 128)[2])}}, "blk.3.mtp.norm.weight"),
    ],
)
def test_a_head_that_is_not_understood_is_left_out(device, blob, change, cause):
    _, plan = plan_load(blob(edited(qwen35("qwen-moe-tiny", single_experts=True)[1], **change)), device)
    assert plan.drafting.file is None and cause in plan.drafting.note


def test_other_unknown_tensors_are_still_refused(device, blob):
    file = edited(qwen35("qwen-tiny")[1], add={"blk.0.v.weight": floats(0, 1, 8)})
    with pytest.raises(UnsupportedError, match=r"does not use: 'blk\.0\.v\.weight'"):
        plan_load(blob(file), device)


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("key", ["norm_top_k_prob", "ssm.v_head_reordered"])
def test_keys_that_change_the_maths_are_obeyed(device, key):
    file = resized("qwen-moe-tiny", pattern="D")
    usual, changed = (load_quickly(each, device, mtp=False) for each in (file, edited(file, {key: False})))
    assert relative_error(changed.logits(TOKENS[:9]), usual.logits(TOKENS[:9])) > 0.01
    assert check_blocks(changed.engine.decoder, [9])
