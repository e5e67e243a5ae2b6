"""Whole models: on the CPU through the references, and with --gpu through the kernels.

llama_cpp_logits.safetensors holds `logits[ROWS, COLUMNS]` of TOKENS for each of MODELS, from llama.cpp b9222 (CPU).
Each model was saved with `write_gguf`, its weights were expanded to F32 with `gguf.quants.dequantize` so that no
activation is quantized, and one `llama_decode` call read all the tokens. That build takes the number of Mamba-2 heads
from `attention.head_count`, so the key was set to 8 in its copy of mamba2-tiny.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.models import (
    MODELS,
    PRESET_NAMES,
    TOKENS,
    assert_logits_agree,
    edited,
    load_quickly,
    resized,
    stacked,
)
from tritonkern.synthetic.model import synthetic_model
from tritonkern.timing.teacher_forcing import TeacherForcing

pytestmark = pytest.mark.usefixtures("references")
ROWS, COLUMNS = slice(4, None, 5), slice(None, None, 40)


def llama_cpp_logits(name):
    return load_file(Path(__file__).with_name("llama_cpp_logits.safetensors"))[name]


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_with_llama_cpp(device, name):
    model = load_quickly(MODELS[name](), device)
    logits = model.logits(TOKENS)
    assert (logits.shape, logits.dtype) == ((150, 1000), torch.float32)
    assert_logits_agree(logits[ROWS, COLUMNS], llama_cpp_logits(name), model)


@pytest.mark.parametrize("name", PRESET_NAMES)
def test_micro_batches_agree_with_one_pass(device, name):
    model = load_quickly(MODELS[name](), device)
    whole = model.logits(TOKENS)
    model.engine.limit_micro_batch(74)
    assert_logits_agree(model.logits(TOKENS)[74:], whole[74:], model)


@pytest.mark.parametrize("name", PRESET_NAMES)
def test_decoding_agrees_with_prefill(device, name):
    model = load_quickly(MODELS[name](), device)
    whole, forcing = model.logits(TOKENS[:90]), TeacherForcing(model.engine)
    rows = [forcing.prefill(TOKENS[:60])[None]]
    rows += [forcing.decode([part.tolist()])[0] for part in torch.tensor(TOKENS[60:90]).split([1, 1, 1, 8, 8, 8, 3])]
    assert_logits_agree(torch.cat(rows), whole[59:], model)


@pytest.mark.parametrize(
    ("name", "fused", "parts"),
    [
        ("llama-tiny", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("granite-tiny", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
        ("qwen-tiny", "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        ("qwen-tiny", "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        ("qwen-moe-tiny", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
    ],
)
def test_fused_tensors_give_the_same_logits(device, name, fused, parts):
    apart, together = (load_quickly(file, device) for file in (MODELS[name](), stacked(MODELS[name](), fused, parts)))
    assert torch.equal(together.logits(TOKENS), apart.logits(TOKENS))


def test_fused_gated_attention(device):
    file = resized("qwen-tiny", pattern="***", keys={"full_attention_interval": 1})
    apart, together = (
        load_quickly(each, device) for each in (file, stacked(file, "attn_qkv", ["attn_q", "attn_k", "attn_v"]))
    )
    assert torch.equal(together.logits(TOKENS[:20]), apart.logits(TOKENS[:20]))


def test_a_tied_output_is_the_embedding(device):
    tied = MODELS["mamba2-tiny"]()
    info = tied.tensors["token_embd.weight"]
    untied = edited(tied, add={"output.weight": (info.ggml_type, info.shape, tied.read(info.name, "cpu"))})
    model = load_quickly(tied, device)
    assert model.engine.decoder.output is model.engine.decoder.embedding
    assert torch.equal(model.logits(TOKENS), load_quickly(untied, device).logits(TOKENS))


@pytest.mark.parametrize("has_tensors", [True, False])
def test_an_mtp_block_is_skipped(device, has_tensors):
    file = synthetic_model("nemotron-tiny", mtp=True)
    head = [name for name in file.tensors if name.startswith("blk.6.")]
    assert head
    model = load_quickly(edited(file, remove=() if has_tensors else head), device)
    assert_logits_agree(model.logits(TOKENS)[ROWS, COLUMNS], llama_cpp_logits("nemotron-tiny"), model)


def test_nemotron_needs_no_rms_epsilon_key(device):
    model = load_quickly(edited(MODELS["nemotron-h-tiny"](), {"attention.layer_norm_rms_epsilon": None}), device)
    assert_logits_agree(model.logits(TOKENS)[ROWS, COLUMNS], llama_cpp_logits("nemotron-h-tiny"), model)
