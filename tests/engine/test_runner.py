from dataclasses import replace

import pytest
import torch

from tests.models import MODELS, TOKENS, assert_logits_agree, load_quickly, smallest_nemotron, smallest_qwen
from tritonkern.engine.plan import PADDED_LENGTHS
from tritonkern.engine.runner import Runner
from tritonkern.model.model import Model
from tritonkern.runtime.errors import TooLargeError


def new_runner(model, **changes):
    return Runner(model.runner.decoder, replace(model.runner.plan, **changes))


@pytest.mark.parametrize("make", [smallest_nemotron, smallest_qwen])
def test_kernels_agree_with_the_references(device, monkeypatch, make):
    """Through the kernels: a pass that is padded to a length with 16-bit types, a short one, and a decoding step."""
    tokens = torch.tensor(TOKENS[:74], device=device) % 300
    model = load_quickly(make(), device, mtp=False)
    assert model.runner.decoder.dtype == torch.bfloat16
    model.runner.padded_lengths, model.runner.largest_micro_batch = PADDED_LENGTHS, 67
    prompt = model.logits(tokens[:71])
    steps = model.runner.decode(tokens[None, 71:])[0]
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    expected = load_quickly(make(), "cpu").logits(tokens)
    for out, rows in [(prompt[:67], slice(67)), (prompt[67:], slice(67, 71)), (steps, slice(71, 74))]:
        assert_logits_agree(out, expected[rows], model)


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("name", ["nemotron-tiny", "qwen-moe-tiny"])
def test_padding_changes_nothing(device, name):
    model = load_quickly(MODELS[name](), device, context=40)
    padded, tokens = new_runner(model, slots=2), torch.tensor(TOKENS, device=device)
    padded.padded_lengths, model.runner.padded_lengths, results = PADDED_LENGTHS, (), []
    for earlier in (tokens[50:90], tokens[100:140]):
        padded.clear()
        padded.prefill(earlier)
        padded.clear(1)
        results.append(torch.cat([padded.prefill(part, 1) for part in tokens[:40].split([17, 1, 16, 6])]))
    assert torch.equal(*results)
    assert_logits_agree(results[0], model.logits(tokens[:40])[[16, 17, 33, 39]], model)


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
@pytest.mark.parametrize("name", ["nemotron-tiny", "llama-tiny", "granite-tiny", "qwen-moe-tiny"])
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


@pytest.mark.large
@pytest.mark.parametrize("name", ["nemotron-tiny", "qwen-tiny"])
def test_a_row_has_the_same_bits_in_any_batch(device, name):
    runner = new_runner(load_quickly(MODELS[name](), device, context=32), slots=64)
    tokens, rows = torch.tensor(TOKENS, device=device), []
    for batch in (*range(1, 10), 17, 64):
        for slot in range(batch):
            runner.clear(slot)
            runner.prefill(tokens[slot : 2 * slot % 20 + slot + 5], slot)
        rows.append(runner.decode(tokens[:batch, None].flip(0), range(batch)[::-1])[-1].clone())
    assert all(torch.equal(row, rows[0]) for row in rows)


@pytest.mark.usefixtures("references")
def test_the_cache_grows_without_changing_anything(device):
    model = load_quickly(MODELS["llama-tiny"](), device, context=24)
    expected = model.generate(TOKENS[:5], 18, stop_tokens=()).tokens
    model = Model(model.name, new_runner(model, first_capacity=4), None)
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
