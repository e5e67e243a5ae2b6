import pytest
import torch

from tests.models import MODELS, TOKENS, assert_logits_agree, load_quickly, replanned, smallest_nemotron, smallest_qwen
from tritonkern.engine.passes import PromptChunk
from tritonkern.engine.plan import PADDED_LENGTHS
from tritonkern.runtime.errors import TooLargeError
from tritonkern.timing.teacher_forcing import TeacherForcing


@pytest.mark.parametrize("make", [smallest_nemotron, smallest_qwen])
def test_kernels_agree_with_the_references(device, monkeypatch, make):
    """Through the kernels: a ragged pass, padded to a length with 16-bit types, a short one, and a decode step."""
    tokens, model = [token % 300 for token in TOKENS[:74]], load_quickly(make(), device, batch=2, context=80)
    assert model.engine.decoder.dtype == torch.bfloat16
    runner, steps = model.engine.runner, model.engine.steps
    runner.padded_lengths = PADDED_LENGTHS
    runner.cache.set_pages(0, [1]), runner.cache.set_pages(1, [0])
    outputs = runner.prefill([PromptChunk(tokens[60:], 0, 0), PromptChunk(tokens[:53], 1, 0)], True).outputs
    out = [*runner.logits(outputs, 14, 53), runner.prefill([PromptChunk(tokens[53:57], 1, 53)]).logits.clone()]
    steps.slots[0], steps.lengths[0], steps.inputs[0, :3] = 1, 57, torch.tensor(tokens[57:60])
    steps.verify(1, 2)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    expected = load_quickly(make(), "cpu").logits(tokens[:60])
    assert_logits_agree(out[0], expected[:53], model)
    assert_logits_agree(torch.cat([out[1], steps.logits(1, 2)[0]]), expected[56:], model)


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("name", ["nemotron-tiny", "qwen-moe-tiny"])
def test_padding_and_earlier_sequences_change_nothing(device, name):
    model, results = replanned(load_quickly(MODELS[name](), device, context=40), largest_micro_batch=17), []
    forcing = TeacherForcing(model.engine)
    forcing.runner.padded_lengths = PADDED_LENGTHS
    for earlier in (TOKENS[50:90], TOKENS[100:140]):
        forcing.prefill(earlier)
        results.append(torch.stack([forcing.prefill(TOKENS[:length]) for length in (17, 18, 33, 40)]))
    assert torch.equal(*results)
    forcing.runner.padded_lengths = ()
    assert_logits_agree(results[0], model.logits(TOKENS[:40])[[16, 17, 32, 39]], model)


@pytest.mark.usefixtures("references")
def test_slots_are_independent(device):
    model = load_quickly(MODELS["nemotron-h-tiny"](), device, context=64, batch=6)
    forcing, slots = TeacherForcing(model.engine, 6), [4, 0, 5, 2, 1]
    sequences = [each.tolist() for each in torch.tensor(TOKENS).split([20, 25, 30, 35, 40])]
    for slot, tokens in zip(slots, sequences, strict=True):
        forcing.prefill(tokens[:-8], slot)
    together = forcing.decode([tokens[-8:] for tokens in sequences], slots)
    for logits, tokens in zip(together, sequences, strict=True):
        assert_logits_agree(logits, model.logits(tokens)[-8:], model)
    with pytest.raises(TooLargeError, match="65 tokens do not fit the context of 64"):
        forcing.prefill(TOKENS[:65])


@pytest.mark.large
@pytest.mark.parametrize("name", ["nemotron-tiny", "llama-tiny", "granite-tiny", "qwen-moe-tiny"])
def test_decoding_is_batch_invariant_and_graphs_change_no_bit(device, name):
    model = load_quickly(MODELS[name](), device, context=256, batch=8)
    tokens = torch.tensor(TOKENS[:64]).view(8, 8).tolist()
    eager, captured = (TeacherForcing(replanned(model, graphs=graphs).engine, 8) for graphs in (False, True))
    for forcing in (eager, captured):
        for slot in range(8):
            forcing.prefill(TOKENS[: 119 + slot], slot)
    together = eager.decode(tokens, range(8))
    for slot in (0, 3, 7):
        for index in range(8):
            assert torch.equal(captured.decode([[tokens[slot][index]]], [slot])[0, 0], together[slot, index])


@pytest.mark.large
@pytest.mark.parametrize("name", ["nemotron-tiny", "qwen-tiny"])
def test_a_row_has_the_same_bits_in_any_batch(device, name):
    forcing, rows = TeacherForcing(load_quickly(MODELS[name](), device, context=32, batch=64).engine, 64), []
    for batch in (*range(1, 10), 17, 33, 64):
        for slot in range(batch):
            forcing.prefill(TOKENS[slot : 2 * slot % 20 + slot + 5], slot)
        rows.append(forcing.decode([[token] for token in TOKENS[:batch][::-1]], range(batch)[::-1])[-1])
    assert all(torch.equal(row, rows[0]) for row in rows)
