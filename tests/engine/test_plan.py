"""Files that must be refused, and the sharing of memory. Nothing here may read a weight."""

from dataclasses import replace

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.models import edited, floats
from tritonkern.engine.planner import make_plan
from tritonkern.model.loading import load
from tritonkern.runtime.errors import ModelFileError, TooLargeError, UnsupportedError
from tritonkern.synthetic.model import synthetic_model

GIB = 1 << 30
META = torch.device("meta")


def refuse(file, error, message, **options):
    unreadable = replace(file, source=lambda info, device: pytest.fail(f"{info.name} was read"))
    with pytest.raises(error, match=message) as caught:
        load(unreadable, "cpu", **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("preset", "keys", "error", "message"),
    [
        ("llama-tiny", {"rope.scaling.type": "yarn"}, UnsupportedError, "rope.scaling.type = 'yarn'"),
        ("llama-tiny", {"rope.scaling.type": "longrope"}, UnsupportedError, "longrope"),
        ("llama-tiny", {"rope.scaling.attn_factor": 1.2}, UnsupportedError, "attn_factor"),
        ("llama-tiny", {"rope.dimension_count": 66}, ModelFileError, "rope.dimension_count is 66"),
        ("llama-tiny", {"attention.causal": False}, UnsupportedError, "attention.causal"),
        ("llama-tiny", {"attention.value_length": 32}, UnsupportedError, "value_length"),
        ("llama-tiny", {"attention.key_length": 576, "attention.value_length": 576}, UnsupportedError, "size 576"),
        ("llama-tiny", {"attention.head_count_kv": 3}, ModelFileError, "a divisor of the 4 heads"),
        ("llama-tiny", {"attention.head_count": 0}, ModelFileError, "attention.head_count is 0"),
        ("llama-tiny", {"attention.layer_norm_rms_epsilon": None}, ModelFileError, "rms_epsilon is missing"),
        ("llama-tiny", {"context_length": "long"}, ModelFileError, "context_length is 'long'"),
        ("llama-tiny", {"feed_forward_length": 640}, ModelFileError, r"blk.0.ffn_up.weight has shape \[608, 256\]"),
        ("llama-tiny", {"block_count": 2**31 - 1}, ModelFileError, "no tensor blk.3."),
        ("llama-tiny", {"block_count": 2}, UnsupportedError, "does not use: 'blk.2."),
        ("llama-tiny", {"nextn_predict_layers": 3}, ModelFileError, "nextn_predict_layers is 3"),
        ("nemotron-tiny", {"feed_forward_length": [0, 352]}, ModelFileError, "feed_forward_length .* for block 2"),
        ("nemotron-tiny", {"expert_used_count": 13}, ModelFileError, "at most the 12 experts"),
        ("nemotron-tiny", {"expert_group_count": 4, "expert_group_used_count": 2}, UnsupportedError, "group_count"),
        ("mamba2-tiny", {"ssm.conv_kernel": 99}, ModelFileError, "conv_kernel is 99"),
        ("mamba2-tiny", {"ssm.group_count": 3}, ModelFileError, "a multiple of 3"),
    ],
)
def test_bad_keys(preset, keys, error, message):
    refuse(edited(synthetic_model(preset), keys), error, message)


def test_bad_tensors():
    file = synthetic_model("nemotron-tiny")
    refuse(edited(file, remove=["blk.5.ssm_d"]), ModelFileError, "no tensor blk.5.ssm_d")
    refuse(edited(file, add={"blk.1.ffn_up_exps.scale": floats(1, 2, 12)}), UnsupportedError, "ffn_up_exps.scale")
    refuse(edited(file, add={"blk.0.ssm_a": floats(-2, -1, 9)}), ModelFileError, r"ssm_a has shape \[9\]")
    ternary = {"output.weight": (Type.TQ2_0, (1000, 256), None)}
    refuse(edited(file, add=ternary), UnsupportedError, "output.weight: quant type TQ2_0")


def test_bad_architecture_and_options():
    file = synthetic_model("llama-tiny")
    refuse(replace(file, metadata={"general.architecture": "bert"}), UnsupportedError, "'bert' is not supported")
    refuse(file, UnsupportedError, "MTP", mtp=True)
    refuse(file, ValueError, "context is 0", context=0)
    refuse(file, ValueError, "prefix_cache is -1", prefix_cache=-1)
    refuse(file, TooLargeError, "8,193 tokens .* 8,192", context=8193)


def test_too_large(host_memory):
    host_memory(64 * GIB)
    refuse(synthetic_model("nemotron-super"), TooLargeError, r"needs 8\d.\d+ GiB .* has 64.00 GiB free")
    host_memory(GIB // 2)
    refuse(synthetic_model("nemotron-tiny"), TooLargeError, "cache for 1,000,000 tokens", context=10**6)


def planned(preset, gibibytes, layers=None, **options):
    return make_plan(synthetic_model(preset, layers), META, free_on=lambda _: gibibytes * GIB, **options)


@pytest.mark.parametrize("slots", [1, 32])
def test_one_sequence_can_use_the_whole_pool(slots):
    made = planned("qwen-27b", 78, slots=slots, mtp=True)
    assert (made.context, made.pool_tokens, made.micro_batch()) == (262144, 262144 + 1024, 16384)
    assert 7.8 * GIB < made.saved_states * made.stages[0].memory.saved_state <= 8 * GIB


def test_each_slot_gets_a_given_context_as_far_as_memory_goes():
    assert planned("qwen-27b", 78, slots=8, context=1000).pool_tokens == 9 * 1024
    made = planned("qwen-27b", 32, slots=8, context=100_000)
    assert made.context == 100_000 <= made.pool_tokens < 200_000


def test_the_caches_and_the_micro_batch_share_scarce_memory():
    made = planned("nemotron-super", 27, 26)
    (stage,) = made.stages
    assert 16384 < made.context == made.pool_tokens < 1 << 20 and 256 < made.micro_batch() < 16384 and made.saved_states
    assert made.cache_bytes(stage) + made.micro_batch() * stage.memory.scratch <= stage.spare_bytes


def test_the_prefix_cache_keeps_to_its_budget():
    assert [planned("qwen-27b", 78, prefix_cache=size).saved_states for size in (0, GIB)] == [0, 6]
    assert planned("llama-tiny", 78).saved_states == 0
    with pytest.raises(TooLargeError, match=r"a prefix cache of 30\.00 GiB does not fit"):
        planned("qwen-27b", 32, prefix_cache=30 * GIB)
