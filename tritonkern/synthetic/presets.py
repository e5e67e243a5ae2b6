"""The sizes of the synthetic models: published ones for timing, and tiny ones for tests."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Preset:
    """`pattern` has a letter for each layer: M is Mamba-2, D the delta rule, * attention, E experts, - a dense FFN.

    A size of 0 leaves that part out. `keys` holds the metadata that no size implies, without the architecture's prefix.
    """

    architecture: str
    pattern: str
    hidden_size: int
    vocabulary: int = 1000
    context: int = 1 << 18
    tied: bool = False
    mtp: bool = False
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 128
    ssm_heads: int = 0
    ssm_groups: int = 0
    ssm_head_dim: int = 64
    state_dim: int = 128
    ffn: int = 0
    experts: int = 0
    top_k: int = 0
    latent: int = 0
    shared_ffn: int = 0
    keys: Mapping[str, Any] = field(default_factory=dict)


_NEMOTRON = {"attention.layer_norm_epsilon": 1e-5}
_NEMOTRON_MOE = {**_NEMOTRON, "expert_shared_count": 1, "expert_weights_norm": True, "expert_weights_scale": 5.0}
_QWEN3 = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
_QWEN35 = {
    **_QWEN3,
    "rope.freq_base": 1e7,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "full_attention_interval": 4,
}
_GRANITE = {
    "embedding_scale": 12.0,
    "residual_scale": 0.22,
    "attention.scale": 1 / 64,
    "logit_scale": 6.0,
    "rope.scaling.finetuned": False,
}

# fmt: off
_QWEN_TINY = Preset(
    "qwen35", "DDD*", 256, mtp=True, heads=4, kv_heads=2, head_dim=256, ssm_heads=6, ssm_groups=2, ssm_head_dim=128,
    ffn=768, keys=_QWEN35,
)
_QWEN3_TINY = Preset("qwen3", "***", 256, tied=True, heads=4, kv_heads=2, ffn=768, keys=_QWEN3)

PRESETS = {
    "nemotron-super": Preset(
        "nemotron_h_moe", "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME",
        4096, vocabulary=131072, context=1 << 20, heads=32, kv_heads=2, ssm_heads=128, ssm_groups=8,
        ffn=2688, experts=512, top_k=22, latent=1024, shared_ffn=5376, keys=_NEMOTRON_MOE,
    ),
    "nemotron-nano": Preset(
        "nemotron_h_moe", "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        2688, vocabulary=131072, context=1 << 20, heads=32, kv_heads=2, ssm_heads=64, ssm_groups=8,
        ffn=1856, experts=128, top_k=6, shared_ffn=3712, keys={**_NEMOTRON_MOE, "expert_weights_scale": 2.5},
    ),
    "nemotron-tiny": Preset(
        "nemotron_h_moe", "MEM*EM", 256, context=1 << 20, heads=4, kv_heads=2, ssm_heads=8, ssm_groups=2,
        ffn=352, experts=12, top_k=3, latent=256, shared_ffn=512, keys=_NEMOTRON_MOE,
    ),
    "nemotron-h-tiny": Preset(
        "nemotron_h", "M-M*-", 256, heads=4, kv_heads=2, ssm_heads=8, ssm_groups=2, ffn=608, keys=_NEMOTRON,
    ),
    "mamba2-tiny": Preset("mamba2", "MMM", 256, context=1 << 20, tied=True, ssm_heads=8, ssm_groups=1),
    "granite-tiny": Preset(
        "granitehybrid", "M*M", 256, tied=True, heads=4, kv_heads=2, head_dim=64, ssm_heads=8, ssm_groups=1,
        ffn=256, experts=12, top_k=3, shared_ffn=512, keys=_GRANITE,
    ),
    "llama-tiny": Preset(
        "llama", "***", 256, context=8192, heads=4, kv_heads=2, head_dim=64, ffn=608,
        keys={"rope.freq_base": 1e5, "rope.dimension_count": 64},
    ),
    "qwen-27b": replace(
        _QWEN_TINY, pattern="DDD*" * 16, hidden_size=5120, vocabulary=248320, heads=24, kv_heads=4, ssm_heads=48,
        ssm_groups=16, ffn=17408,
    ),
    "qwen-35b": replace(
        _QWEN_TINY, architecture="qwen35moe", pattern="DDD*" * 10, hidden_size=2048, vocabulary=248320, heads=16,
        ssm_heads=32, ssm_groups=16, ffn=512, experts=256, top_k=8, shared_ffn=512,
    ),
    "qwen-tiny": _QWEN_TINY,
    "qwen-moe-tiny": replace(_QWEN_TINY, architecture="qwen35moe", ffn=256, experts=12, top_k=3, shared_ffn=512),
    "qwen3-tiny": _QWEN3_TINY,
    "qwen3-moe-tiny": replace(_QWEN3_TINY, architecture="qwen3moe", tied=False, ffn=256, experts=12, top_k=3),
}
# fmt: on
