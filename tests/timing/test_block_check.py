import pytest

from tests.models import MODELS, load_quickly
from tritonkern.nets.blocks import feed_forward
from tritonkern.timing.block_check import CheckError, check_blocks

pytestmark = pytest.mark.usefixtures("references")


@pytest.mark.parametrize("name", ["granite-tiny", "llama-scaled-rope-and-biases", "llama-experts", "qwen-moe-tiny"])
def test_right_blocks_pass(device, name, monkeypatch):
    monkeypatch.setattr("tritonkern.timing.block_check.EXPERTS_AT_ONCE", 5)
    checks = check_blocks(load_quickly(MODELS[name](), device).runner.network, [200, 500])
    assert {(check.micro_batch, check.tokens) for check in checks} == {(200, 400), (500, 320)}
    assert all(0 < check.error < check.tolerance for check in checks)


def test_each_mix_of_quant_types_is_a_kind(device):
    checks = check_blocks(load_quickly(MODELS["llama-tiny"](), device).runner.network, [320])
    assert [(check.block, check.kind) for check in checks] == [
        (block, kind) for block in (0, 2) for kind in ("Attention", "FeedForward")
    ]


@pytest.mark.parametrize("spoil", [lambda ids: (ids + 1) % 12, lambda ids: ids[:, [0, 0, 1]], lambda ids: ids + 12])
def test_wrong_routing_is_not_shared_with_the_reference(device, monkeypatch, spoil):
    choose = feed_forward.choose_experts
    monkeypatch.setattr(feed_forward, "choose_experts", lambda *args: (spoil(choose(*args)[0]), choose(*args)[1]))
    with pytest.raises(CheckError, match="router"):
        check_blocks(load_quickly(MODELS["llama-experts"](), device).runner.network, [320])
