"""Patched models against the library's own code. On the CPU, ops run their references."""

import subprocess
import sys
from importlib import import_module

import pytest
import torch

from tests.calls import Calls
from tritonkern.compat.transformers import MODELS, patch_transformers
from tritonkern.ref.accuracy import TOLERANCES, relative_error

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("references")
LIMIT = TOLERANCES["block"][torch.float32]

COMMON = {"vocab_size": 100, "hidden_size": 64, "initializer_range": 0.1, "eos_token_id": None, "pad_token_id": 0}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1}
QWEN = ATTENTION | {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 256,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
}  # fmt: skip
CONFIGS = {
    "mamba2": ("Mamba2Config", {
        "num_hidden_layers": 2, "num_heads": 4, "head_dim": 32, "state_size": 32, "n_groups": 2, "chunk_size": 16,
    }),
    "nemotron_h": ("NemotronHConfig", ATTENTION | {
        "hybrid_override_pattern": "M*M", "head_dim": 32, "mamba_num_heads": 4, "mamba_head_dim": 32,
        "ssm_state_size": 32, "n_groups": 2, "chunk_size": 16,
    }),
    "granitemoehybrid": ("GraniteMoeHybridConfig", ATTENTION | {
        "num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 32,
        "mamba_n_groups": 2, "mamba_chunk_size": 16, "num_local_experts": 0, "shared_intermediate_size": 64,
    }),
    "qwen3_5": ("Qwen3_5TextConfig", QWEN | {"intermediate_size": 64}),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", QWEN | {
        "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    }),
}  # fmt: skip


def build(name, device, **changes):
    kind, sizes = CONFIGS[name]
    config = getattr(transformers, kind)(**COMMON | sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # weak decay, so that a wrong state shows
            parameter.data.uniform_(-4, 0)
        if key.endswith("norm.weight"):
            parameter.data.uniform_(0.5, 1.5)
    return model.to(device).eval()


def tokens(device, *shape):
    return torch.randint(1, 100, shape).to(device)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_logits_and_cached_generation_of_a_padded_batch(device, name):
    model, ids = build(name, device), tokens(device, 2, 21)
    mask = torch.ones_like(ids)
    mask[0, :6] = 0

    def run():
        options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        generated = model.generate(ids, attention_mask=mask, **options)
        return model(ids, use_cache=False).logits, torch.stack(generated.logits), generated.sequences

    expected = run()
    with patch_transformers(), Calls() as calls:
        results = run()
    recurrent = {"delta_scan", "delta_step"} if "qwen" in name else {"ssd_scan", "selective_update"}
    assert calls.names == {"causal_conv1d", "window_update", "gated_group_norm"} | recurrent
    assert max(relative_error(*pair, per_row=True) for pair in zip(results[:2], expected[:2], strict=True)) < LIMIT
    assert torch.equal(results[2], expected[2])


@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_5"])
@torch.no_grad()
def test_a_prompt_in_pieces(device, name):
    model, ids = build(name, device), tokens(device, 1, 12)
    expected, cache, pieces = model(ids).logits, None, []
    with patch_transformers():
        for piece in ids.split([2, 6, 1, 3], 1):
            output = model(piece, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            pieces.append(output.logits)
    assert relative_error(torch.cat(pieces, 1), expected, per_row=True) < LIMIT


@torch.no_grad()
def test_packed_sequences_stay_apart(device):
    mixer, x = build("mamba2", device).backbone.layers[0].mixer, torch.randn(1, 9, 64).to(device)
    expected = torch.cat([mixer(x[:, :4]), mixer(x[:, 4:])], 1)
    with patch_transformers():
        out = mixer(x, seq_idx=(torch.arange(9, device=device) >= 4).int()[None])
    assert relative_error(out, expected, per_row=True) < LIMIT


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5"])
def test_gradients_are_the_librarys(name):
    model, ids = build(name, "cpu").train(), tokens("cpu", 1, 9)

    def gradients():
        return torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, list(model.parameters()))

    expected = gradients()
    with patch_transformers(), Calls() as calls:
        torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)
    assert not calls.seen


def gated_norm(name, device, weight_dtype):
    norm = next(each for each in build(name, device).modules() if type(each).__name__.endswith("RMSNormGated"))
    x, gate = torch.randn(2, 3, 2 * len(norm.weight)).to(device, torch.bfloat16).chunk(2, -1)
    return norm.to(weight_dtype), x, gate


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_5"])
@torch.no_grad()
def test_the_gated_norms_kernel_on_slices_of_16_bits(monkeypatch, device, name, weight_dtype):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device.type == "cpu")))
    norm, x, gate = gated_norm(name, device, weight_dtype)
    dtype, expected = norm(x, gate).dtype, norm(x.float(), gate)
    with patch_transformers(), Calls() as calls:
        y = norm(x, gate)
    assert calls.names == {"gated_group_norm"} and y.dtype == dtype
    assert relative_error(y, expected, per_row=True) < TOLERANCES["scan"][torch.bfloat16]


def test_a_norm_that_alone_is_trained_gets_its_gradient():
    norm, x, gate = gated_norm("qwen3_5", "cpu", torch.float32)
    with patch_transformers():
        assert norm(x, gate).requires_grad


@torch.no_grad()
def test_an_unsupported_call_stays_with_the_library_and_says_so():
    model, ids = build("mamba2", "cpu", hidden_act="gelu"), tokens("cpu", 1, 9)
    expected = model(ids).logits
    with patch_transformers(), pytest.warns(UserWarning, match="its own causal_conv1d_fn.*gelu"):
        assert relative_error(model(ids).logits, expected) < LIMIT


@torch.no_grad()
def test_a_patched_layer_compiles_whole():
    mixer, x = build("mamba2", "cpu").backbone.layers[0].mixer, torch.randn(1, 9, 64)
    expected = mixer(x)
    with patch_transformers():
        assert relative_error(torch.compile(mixer, fullgraph=True, backend="aot_eager")(x), expected) < LIMIT


def test_undo_restores_everything():
    modules = [import_module(f"transformers.models.{name}.modeling_{name}") for name in MODELS]
    loader = import_module("transformers.quantizers.quantizer_gguf")
    owners = [
        *modules,
        modules[-1].Qwen3_5MoeRMSNormGated,
        loader,
        loader.GgufHfQuantizer,
        import_module("transformers.integrations.gguf.utils").GgufLinear,
    ]
    before = [dict(vars(owner)) for owner in owners]
    with patch_transformers() as patch:
        assert patch_transformers() is patch and not patch.skipped
        assert all(dict(vars(owner)) != stock for owner, stock in zip(owners, before, strict=True))
    assert [dict(vars(owner)) for owner in owners] == before
    with patch_transformers() as second:
        patch.undo()
        assert second is not patch and dict(vars(owners[0])) != before[0]


def test_an_unknown_version_is_patched_where_it_can_be(monkeypatch):
    module = import_module("transformers.models.mamba2.modeling_mamba2")
    monkeypatch.delattr(module, "causal_conv1d_fn")
    monkeypatch.setattr(module, "mamba2_chunk_scan", changed := lambda x, A, dt: None)
    monkeypatch.setattr("transformers.integrations.gguf.utils.GgufLinear.forward", lambda self, x, scale: None)
    with pytest.warns(UserWarning, match="could not patch mamba2.causal_conv1d_fn"), patch_transformers() as patch:
        assert module.mamba2_chunk_scan is changed
    assert set(patch.skipped) == {"mamba2.causal_conv1d_fn", "mamba2.mamba2_chunk_scan", "gguf"}
    assert "mamba2.causal_conv1d_update" in patch.patched


def test_importing_does_not_import_the_libraries(pytestconfig):
    names = "transformers", "mamba_ssm", "causal_conv1d", "fla", "vllm_gguf"
    imports = ", ".join(f"tritonkern.compat.{name}" for name in names)
    script = f"import sys, {imports}; sys.exit(any(name in sys.modules for name in {names}))"
    assert subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath).returncode == 0
