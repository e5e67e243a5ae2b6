"""Simulated replies of 256 tokens, in which a round without drafts takes a second."""

import random

import pytest

from tritonkern.engine.draft_policy import DraftPolicy


def speed(acceptance, per_draft, batch=1, fixed=None):
    policy, chance, tokens, seconds = DraftPolicy(7), random.Random(0), 0, 0.0
    for reply in range(1, 21):
        policy.begin()
        while tokens < 256 * reply * batch:
            length = policy.choose(batch) if fixed is None else fixed
            assert batch * (length + 1) <= 64
            policy.note_time(batch, length, 1 + per_draft * length)
            seconds += 1 + per_draft * length
            for _ in range(batch):
                accepted = next((place for place in range(length) if chance.random() >= acceptance), length)
                policy.note_drafts(length, accepted, batch)
                tokens += accepted + 1
    return tokens / seconds / batch


@pytest.mark.parametrize("per_draft", [0.08, 0.3])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.8, 0.9])
def test_it_is_close_to_the_best_fixed_length(acceptance, per_draft):
    assert speed(acceptance, per_draft) > 0.96 * max(speed(acceptance, per_draft, fixed=length) for length in range(8))


@pytest.mark.parametrize("per_draft", [0.2, 0.35, 0.9])
@pytest.mark.parametrize(("batch", "acceptance"), [(16, 0), (16, 0.6), (32, 0), (32, 0.8), (64, 0.9)])
def test_a_large_batch_costs_little(batch, acceptance, per_draft):
    assert speed(acceptance, per_draft, batch) > 0.98
