"""Simulated replies of 256 tokens, in which a step without drafts takes a second."""

import random

import pytest

from tritonkern.engine.draft_policy import DraftPolicy, StepShape


def speed(acceptance, per_draft, batch=1, fixed=None):
    policy, chance, tokens, seconds = DraftPolicy(7), random.Random(0), 0, 0.0
    for reply in range(1, 21):
        policy.begin()
        while tokens < 256 * reply * batch:
            shape, _ = policy.choose(batch, [None] * batch, True, fixed)
            length = shape.drafts
            assert batch * (length + 1) <= 64
            policy.note_time(shape, 1 + per_draft * length)
            seconds += 1 + per_draft * length
            for _ in range(batch):
                accepted = next((place for place in range(length) if chance.random() >= acceptance), length)
                policy.head.note(length, accepted, batch)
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


@pytest.mark.parametrize(
    ("chances", "has_head", "expected"),
    [
        ([0.01], False, (StepShape(1, 0, False), [])),
        ([0.99], False, (StepShape(1, 7, False), [0])),
        ([0.99], True, (StepShape(1, 7, False), [0])),
        ([0.3], True, (StepShape(1, 5, True), [])),
        ([None, 0.95, 0.3, None], True, (StepShape(4, 5, True), [1])),
    ],
)
def test_each_request_gets_the_better_of_the_head_and_its_lookup(chances, has_head, expected):
    policy, batch = DraftPolicy(7), len(chances)
    for length in range(8):
        for uses_head in False, length > 0:
            policy.note_time(StepShape(batch, length, uses_head), 1 + (0.05 + 0.1 * uses_head) * length)
    lookups = [each and [sum(each**at for at in range(length + 1)) for length in range(8)] for each in chances]
    assert policy.choose(batch, lookups, has_head) == expected
