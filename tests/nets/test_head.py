"""A wrong head only lowers acceptance, so its own logits are compared with transformers' layers in float64."""

import gguf
import pytest
import torch
from torch.nn.functional import pad, rms_norm

from tests.models import TOKENS, assert_logits_agree, edited, load_quickly, resized
from tritonkern.timing.tg import ScriptedDrafter

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("references")
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": "eager"}
ATTENTION = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}


def weights_of(file):
    def weight(name):
        info = file.tensors[
            next(each for each in (f"{name}.weight", f"blk.2.{name}.weight", name) if each in file.tensors)
        ]
        return torch.tensor(gguf.quants.dequantize(file.read(info.name, "cpu").numpy(), info.ggml_type)).double()

    return weight


def causal(x):
    return torch.full((len(x), len(x)), -torch.inf, dtype=x.dtype).triu(1)[None, None]


def qwen_block(file, weight):
    """transformers stores a norm's weight less 1."""
    state = {f"self_attn.{theirs}.weight": weight(ours) for theirs, ours in ATTENTION.items()}
    norms = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
    norms |= {f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"}
    state |= {f"{theirs}.weight": weight(ours) - 1 for theirs, ours in norms.items()}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    sizes = {
        **SIZES,
        "head_dim": 256,
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "rope_parameters": rope,
    }
    if file.architecture == "qwen35":
        from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

        config = transformers.Qwen3_5TextConfig(intermediate_size=768, **sizes)
        layer, rotary = qwen.Qwen3_5DecoderLayer(config, 0), qwen.Qwen3_5TextRotaryEmbedding(config)
        state |= {f"mlp.{name}_proj.weight": weight(f"ffn_{name}") for name in ("gate", "up", "down")}
    else:
        from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

        experts = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
        config = transformers.Qwen3_5MoeTextConfig(shared_expert_intermediate_size=512, **experts, **sizes)
        layer, rotary = qwen.Qwen3_5MoeDecoderLayer(config, 0), qwen.Qwen3_5MoeTextRotaryEmbedding(config)
        state |= {
            f"mlp.shared_expert.{name}_proj.weight": weight(f"ffn_{name}_shexp") for name in ("gate", "up", "down")
        }
        state |= {
            "mlp.gate.weight": weight("ffn_gate_inp"),
            "mlp.shared_expert_gate.weight": weight("ffn_gate_inp_shexp").view(1, -1),
            "mlp.experts.gate_up_proj": torch.cat([weight("ffn_gate_exps"), weight("ffn_up_exps")], 1),
            "mlp.experts.down_proj": weight("ffn_down_exps"),
        }
    layer.double().load_state_dict(state)
    return lambda x: layer(x[None], rotary(x, torch.arange(len(x)).expand(3, 1, -1)), causal(x))[0]


def nemotron_block(file, weight):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHBlock

    config = transformers.NemotronHConfig(
        layers_block_type=["attention", "moe"], head_dim=128, n_routed_experts=12, num_experts_per_tok=3,
        moe_intermediate_size=352, moe_shared_expert_intermediate_size=512, moe_latent_size=256,
        routed_scaling_factor=5.0, **SIZES,
    )  # fmt: skip
    attention, experts = (NemotronHBlock(config, index).double() for index in range(2))
    names = {"norm.weight": "attn_norm", **{f"mixer.{theirs}.weight": ours for theirs, ours in ATTENTION.items()}}
    attention.load_state_dict({theirs: weight(ours) for theirs, ours in names.items()})
    names = {
        "norm.weight": "post_attention_norm",
        "mixer.gate.weight": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "blk.2.exp_probs_b.bias",
        "mixer.fc1_latent_proj.weight": "ffn_latent_down",
        "mixer.fc2_latent_proj.weight": "ffn_latent_up",
        **{f"mixer.experts.{name}_proj": f"ffn_{name}_exps" for name in ("up", "down")},
        **{f"mixer.shared_experts.{name}_proj.weight": f"ffn_{name}_shexp" for name in ("up", "down")},
    }
    experts.load_state_dict({theirs: weight(ours) for theirs, ours in names.items()})
    return lambda x: experts(attention(x[None], attention_mask=causal(x)))[0]


def with_own_matrices(file):
    """The head gets an embedding and an output matrix of its own, and shares the trunk's last norm."""
    swaps = {"embed_tokens": file.tensors["output.weight"], "shared_head_head": file.tensors["token_embd.weight"]}
    add = {f"blk.2.nextn.{name}.weight": (*info[1:3], file.read(info.name, "cpu")) for name, info in swaps.items()}
    return edited(file, add=add, remove=["blk.2.nextn.shared_head_norm.weight"])


@pytest.mark.parametrize(
    ("preset", "block", "own"),
    [
        ("qwen-tiny", qwen_block, False),
        ("qwen-tiny", qwen_block, True),
        ("qwen-moe-tiny", qwen_block, False),
        ("nemotron-tiny", nemotron_block, False),
    ],
)
@torch.no_grad()
def test_draft_logits_agree_with_transformers(device, monkeypatch, preset, block, own):
    """Two drafts in every round of a reply, after a prompt of two micro-batches and rounds that keep 0 to 2 drafts."""
    file = resized(preset, pattern="DD" if block is qwen_block else "M*", mtp=True)
    file = with_own_matrices(file) if own else file
    model, weight = load_quickly(file, device, mtp=True, context=64), weights_of(file)
    model.engine.limit_micro_batch(5)
    model.engine.runner.graphs, prompt = None, TOKENS[:9]
    reply = model.generate(prompt, 14, draft_length=0, stop_tokens=()).tokens
    script = [token ^ (place in (1, 3, 8)) for place, token in enumerate(reply)]
    head, seen = model.engine.decoder.head, []
    logits = head.logits
    monkeypatch.setattr(
        head, "logits", lambda rows: seen.append((int(model.engine.steps.positions[0]), logits(rows))) or seen[-1][1]
    )
    model.generate(prompt, 14, draft_length=2, stop_tokens=(), drafter=ScriptedDrafter(model, [prompt], [script], 1))
    steps = [
        (first[0], first[1], second[1]) for first, second in zip(seen[::2], seen[1::2], strict=True) if first[0] < 23
    ]
    assert set(torch.tensor([position for position, *_ in steps]).diff().tolist()) == {1, 2, 3}

    layer, eps = block(file, weight), 1e-6 if block is qwen_block else 1e-5
    names = ("nextn.embed_tokens", "output_norm", "nextn.shared_head_head") if own else ()
    embedding, last_norm, output = map(weight, names or ("token_embd", "nextn.shared_head_norm", "output"))

    def head_outputs(tokens, hidden):
        pair = [
            rms_norm(x, [256], weight(f"nextn.{name}norm"), eps)
            for name, x in (("e", embedding[tokens]), ("h", hidden))
        ]
        return rms_norm(layer(torch.cat(pair, 1) @ weight("nextn.eh_proj").T), [256], last_norm, eps)

    # The trunk's normalised outputs follow from its logits, since the output matrix has more rows than columns.
    trunk = torch.linalg.lstsq(weight("output"), model.logits(prompt + reply).cpu().double().T).solution.T
    for position, first, second in steps:
        tokens, hidden = (prompt + reply)[:position], pad(trunk[: position - 1], (0, 0, 1, 0))
        hidden = torch.cat([hidden, head_outputs(tokens, hidden)[-1:]])
        expected = head_outputs([*tokens, int(first.argmax())], hidden)[-2:] @ output.T
        assert_logits_agree(torch.cat([first, second]), expected, model)
