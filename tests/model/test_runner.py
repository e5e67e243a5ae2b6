from dataclasses import replace

import pytest
import torch

from tests.model.variants import MODELS, TOKENS, assert_logits_agree, load_quickly, smallest_nemotron
from tritonkern.model.runner import Runner
from tritonkern.runtime.errors import TooLargeError


def new_runner(model, **changes):
    return Runner(model.runner.network, replace(model.runner.plan, **changes))


def test_kernels_agree_with_the_references(device, monkeypatch):
    """Prefill and decoding through the kernels, with the 16-bit types of a GPU."""
    tokens = torch.tensor(TOKENS[:12], device=device) % 300
    model = load_quickly(smallest_nemotron(), device)
    assert model.runner.network.dtype == torch.bfloat16
    prompt = model.logits(tokens[:9])
    steps = model.runner.decode(tokens[None, 9:])[0]
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    expected = load_quickly(smallest_nemotron(), "cpu").logits(tokens)
    assert_logits_agree(prompt, expected[:9], model)
    assert_logits_agree(steps, expected[9:], model)


@pytest.mark.usefixtures("references")
def test_slots_are_independent(device):
    """Five sequences of 16 tokens are more than one pass takes, so the batch is also cut."""
    model = load_quickly(MODELS["nemotron-h-tiny"](), device, context=64)
    runner, slots = new_runner(model, slots=6), [4, 0, 5, 2, 1]
    sequences = torch.tensor(TOKENS, device=device).split([20, 25, 30, 35, 40])
    for slot, tokens in zip(slots, sequences, strict=True):
        runner.prefill(tokens[:-16], slot)
    together = runner.decode(torch.stack([tokens[-16:] for tokens in sequences]), slots)
    assert runner.cache.lengths.tolist() == runner.lengths == [25, 40, 35, 0, 20, 30]
    for logits, tokens in zip(together, sequences, strict=True):
        assert_logits_agree(logits, model.logits(tokens)[-16:], model)


@pytest.mark.large
@pytest.mark.parametrize("name", ["nemotron-tiny", "llama-tiny", "granite-tiny"])
def test_decoding_is_batch_invariant_and_graphs_change_no_bit(device, name):
    model = load_quickly(MODELS[name](), device, context=128)
    tokens = torch.tensor(TOKENS[:64], device=device).view(8, 8)
    eager, captured = new_runner(model, slots=8), new_runner(model, slots=8)
    eager.graphs = None
    for runner in (eager, captured):
        for slot in range(8):
            runner.prefill(torch.tensor(TOKENS[: 55 + slot], device=device), slot)
    together = eager.decode(tokens, range(8))
    for slot in (0, 3, 7):
        for index in range(8):
            assert torch.equal(captured.decode(tokens[None, slot, index, None], [slot])[0, 0], together[slot, index])


@pytest.mark.usefixtures("references")
def test_the_cache_grows_without_changing_anything(device):
    model = load_quickly(MODELS["llama-tiny"](), device, context=24)
    expected = model.generate(TOKENS[:5], 18, stop_tokens=()).tokens
    model.runner = new_runner(model, first_capacity=4)
    assert model.generate(TOKENS[:5], 18, stop_tokens=()).tokens == expected
    assert model.runner.cache.capacity == 24


@pytest.mark.usefixtures("references")
def test_bad_steps_change_nothing(device):
    runner = new_runner(load_quickly(MODELS["llama-tiny"](), device, context=8), slots=2)
    tokens = torch.zeros(2, 17, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match="a different slot for each row"):
        runner.decode(tokens[:, :1], [1, 1])
    with pytest.raises(ValueError, match="1 to 16 tokens"):
        runner.decode(tokens[:1])
    with pytest.raises(TooLargeError, match="9 tokens do not fit the context of 8"):
        runner.decode(tokens[:1, :9])
    assert runner.cache.lengths.tolist() == runner.lengths == [0, 0]
