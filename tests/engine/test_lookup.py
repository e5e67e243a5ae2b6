import random
from array import array

from tritonkern.engine.lookup import Lookup


def drafts_after(tokens, count):
    lookup = Lookup(array("i", tokens))
    return lookup.expected_tokens(count) and lookup.drafts(count)


def steps_for(prompt, reply, length=7):
    lookup, steps, done = Lookup(array("i", prompt)), 0, 0
    while done < len(reply):
        drafts = lookup.drafts(length) if lookup.expected_tokens(length) else []
        for token, draft in zip(reply[done:], [*drafts, -1], strict=False):
            lookup.note(token), lookup.tokens.append(token)
            done += 1
            if token != draft:
                break
        steps += 1
    return steps, lookup


def test_the_longest_match_wins_and_a_short_period_repeats():
    assert drafts_after([5, 1, 2, 3, 4, 9, 2, 3, 7, 1, 2, 3], 2) == [4, 9]
    assert drafts_after([8, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]
    assert drafts_after([1, 2, 3], 2) is None and drafts_after([1], 2) is None


def test_a_copy_goes_on_after_an_edit_although_its_lines_look_alike():
    lines = [[90, 91, 100 + line, 92, 93, 94, 200 + line, 95] for line in range(30)]
    original = [token for line in lines for token in line]
    edited = [7 if token == 115 else token for token in original]
    assert steps_for(original, edited)[0] <= len(edited) // 8 + 5


def test_it_learns_that_its_matches_mean_nothing_without_drafting():
    chance = random.Random(0)
    _, lookup = steps_for([0], [chance.randrange(50) for _ in range(600)], 0)
    assert 1 < lookup.expected_tokens(7)[7] < 1.1
