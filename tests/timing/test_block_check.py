import pytest

from tests.faults import wrapping_op
from tests.models import MODELS, load_quickly
from tritonkern.timing.block_check import CheckError, check_blocks

pytestmark = pytest.mark.usefixtures("references")


@pytest.mark.parametrize("name", ["granite-tiny", "llama-scaled-rope-and-biases", "llama-experts", "qwen-moe-tiny"])
def test_right_blocks_pass(device, name, monkeypatch):
    monkeypatch.setattr("tritonkern.timing.block_check.EXPERTS_AT_ONCE", 5)
    checks = check_blocks(load_quickly(MODELS[name](), device).engine.decoder, [200, 500])
    assert {(check.micro_batch, check.tokens) for check in checks} == {(200, 400), (500, 320)}
    assert all(0 < check.error < check.tolerance for check in checks)


def test_each_mix_of_quant_types_is_a_kind(device):
    checks = check_blocks(load_quickly(MODELS["llama-tiny"](), device).engine.decoder, [320])
    assert [(check.block, check.kind) for check in checks] == [
        (block, kind) for block in (0, 2) for kind in ("Attention", "FeedForward")
    ]


@pytest.mark.parametrize("spoil", [lambda ids: (ids + 1) % 12, lambda ids: ids[:, [0, 0, 1]], lambda ids: ids + 12])
def test_wrong_routing_is_not_shared_with_the_reference(device, spoil):
    def choose_wrongly(call, args):
        ids, weights = call(args)
        return spoil(ids), weights

    with wrapping_op("choose_experts", choose_wrongly), pytest.raises(CheckError, match="router"):
        check_blocks(load_quickly(MODELS["llama-experts"](), device).engine.decoder, [320])
