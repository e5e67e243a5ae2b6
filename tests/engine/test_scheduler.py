"""The scheduler and its pools, against a model of the device in which each page holds the prefix before every token."""

from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from tritonkern.engine import scheduler as module
from tritonkern.engine.scheduler import Scheduler, Sequence

PAGE = 4


def sequence(tokens, count=1, **options):
    options = {"micro_batch": 1 << 20, "shares_passes": True, "reuses": True, "caches": True} | options
    return Sequence(array("i", tokens), len(tokens) + count - 1, **options)


class Device:
    """Raises if a sequence could ever read anything but its own tokens."""

    def __init__(self, slots, pages, states, page_size=PAGE):
        self.scheduler, self.page_size = Scheduler(slots, pages, page_size, states), page_size
        self.cells, self.states, self.saved, self.read, self.started = {}, {}, {}, 0, []

    def feed(self, each, start, end):
        assert self.states[each.slot] == start or not self.scheduler.prefixes.is_recurrent
        history = 0
        for position in range(end):
            history, cell = hash((history, each.tokens[position])), self.cell(each, position)
            if position < start:
                assert self.cells[cell] == history
            else:
                self.cells[cell] = history
        self.states[each.slot] = end

    def cell(self, each, position):
        return each.pages[position // self.page_size], position % self.page_size

    def save(self, each, prefix):
        if prefix and prefix.state is not None:
            self.saved[prefix.state] = each.tokens[: self.states[each.slot]]

    def step(self, budget):
        scheduler = self.scheduler
        admissions, passes = scheduler.schedule(budget)
        for each, state, copy in admissions:
            self.started.append(each)
            self.states[each.slot] = 0 if state is None else len(self.saved[state])
            assert state is None or self.saved[state] == each.tokens[: each.prefilled]
            for row in range(self.page_size) if copy else ():
                self.cells[copy[1], row] = self.cells.get((copy[0], row))
        sampled = [each for each, _, _ in admissions if not each.unread]
        for chunks in passes:
            assert len(chunks) == 1 or all(each.shares_passes for each, _, _ in chunks)
            for chunk in chunks:
                each, start, end = chunk
                assert each.shares_passes or end == min(start + each.micro_batch, each.cuts[0])
                self.feed(*chunk)
                self.read += end - start
                self.save(each, scheduler.finish_chunk(chunk))
                sampled += [each] * (not each.unread)
        for each in list(scheduler.running):
            if each.slot >= 0 and not each.unread:
                self.decode(each, each in sampled)
        self.check_pool()
        return passes

    def decode(self, each, is_first):
        if not is_first:
            assert all(victim.shares_passes for victim in self.scheduler.grow(each, len(each.tokens)))
            if each.slot < 0:
                return
            self.feed(each, len(each.tokens) - 1, len(each.tokens))
        each.tokens.append(sum(each.tokens) % 2)
        if len(each.tokens) > each.limit:
            self.save(each, self.scheduler.keep(each, each.limit))
            self.scheduler.remove(each)

    def check_pool(self):
        pool, running, prefixes = self.scheduler.pool, self.scheduler.running, self.scheduler.prefixes.prefixes
        for page in range(pool.size):
            assert pool.users[page] == sum(page in each.pages for each in running)
            assert pool.keepers[page] == sum(page in each.pages for each in prefixes)
        assert sorted(pool.free) == [page for page in range(pool.size) if not pool.users[page] + pool.keepers[page]]
        assert pool.unused == pool.users.count(0) and len({each.slot for each in running}) == len(running)

    def run(self, *sequences, budget=1 << 20):
        """Returns the tokens that were read."""
        self.read, self.check_pool = 0, lambda: None
        self.scheduler.waiting.extend(sequences)
        while self.scheduler.waiting or self.scheduler.running:
            self.step(budget)
        return self.read


arrivals = st.builds(
    lambda tokens, count, boundaries, shares, caches, group: sequence(
        tokens,
        count,
        micro_batch=5,
        boundaries=boundaries,
        shares_passes=shares,
        reuses=caches,
        caches=caches,
        group=group,
    ),
    st.lists(st.integers(0, 1), min_size=1, max_size=16),
    st.integers(1, 17),
    st.tuples(st.integers(-1, 20)),
    st.sampled_from([True, True, False]),
    st.sampled_from([True, True, False]),
    st.sampled_from([0, 0, 0, 0, 1]),
)


@settings(max_examples=300)
@given(
    st.integers(1, 4),
    st.integers(8, 14),
    st.sampled_from([None, 0, 1, 3, 9]),
    st.lists(st.tuples(st.lists(arrivals, max_size=3), st.integers(1, 30), st.none() | st.integers(0, 9)), max_size=25),
)
def test_no_page_leaks_or_is_shared_wrongly_and_no_request_starves(monkeypatch, slots, pages, states, steps):
    """The smallest pool just holds the longest sequence. At the end, newcomers come until the others are done."""
    monkeypatch.setattr(module, "LEAST_SHARED", 3), monkeypatch.setattr(module, "STATE_INTERVAL", 6)
    device, unfinished = Device(slots, pages, states), []
    scheduler = device.scheduler
    for sequences, budget, cancelled in steps:
        scheduler.waiting.extend(sequences)
        unfinished = [*scheduler.running, *scheduler.waiting]
        if cancelled is not None and unfinished:
            scheduler.remove(unfinished.pop(cancelled % len(unfinished)))
        device.step(budget)
    for _ in range(60 * len(unfinished)):
        if not (unfinished := [each for each in unfinished if len(each.tokens) <= each.limit]):
            break
        if len(scheduler.waiting) < len(unfinished) + 2:
            scheduler.waiting.append(sequence([1, 0, 1], 3, group=0))
        device.step(3)
    assert not unfinished
    device.run()
    for prefix in list(scheduler.prefixes.prefixes):
        scheduler.prefixes.remove(prefix)
    assert sorted(scheduler.pool.free) == list(range(pages))


def test_short_prompts_share_a_pass_beside_a_long_one():
    device, long = Device(4, 100, None), sequence(range(100))
    device.scheduler.waiting.append(long)
    device.step(20)
    device.scheduler.waiting.extend([sequence([200] * 3), sequence([300] * 4)])
    (chunks,) = device.step(20)
    assert [end - start for _, start, end in chunks] == [3, 4, 13]


def test_a_long_prompt_can_be_left_anywhere_for_at_most_an_interval():
    device, prompt = Device(1, 400, 20, 128), list(range(16000))
    assert device.run(sequence(prompt)) == 16000
    assert device.run(sequence(prompt + [1] * 300)) == 300
    assert device.run(sequence(prompt[:9000] + [1] * 300)) == 9300 - 8192
    assert device.run(sequence(prompt[:9000] + [2] * 300)) == 300
    assert device.run(sequence(prompt)) == 0


def test_requests_that_come_together_read_what_they_share_once():
    for states in None, 20:
        agents = [sequence([*range(1000), *[agent] * 50]) for agent in range(4)]
        assert Device(4, 100, states, 128).run(*agents) == 1000 + 4 * 50
        assert Device(4, 100, states, 128).run(*(sequence(range(1000)) for _ in range(4))) == 1000 + 3 * (not states)


def test_a_long_history_outlives_short_requests_but_not_for_ever():
    for others, read in (30, 10), (700, 3010):
        device, history = Device(1, 400, 8, 128), list(range(3000))
        device.run(sequence(history), *(sequence([other + 1] * 50) for other in range(others)))
        assert device.run(sequence(history + [1] * 10)) == read


def test_the_youngest_request_that_may_be_is_preempted():
    device = Device(3, 13, None)
    old, young, fixed = sequence([1] * 4, 20), sequence([2] * 4, 20), sequence([3] * 4, 20, shares_passes=False)
    device.run(old, young, fixed)
    assert device.started == [old, young, fixed, young]


def test_pages_that_are_reserved_and_never_used_evict_nothing():
    device, history = Device(1, 10, None), list(range(12))
    device.run(sequence(history))
    device.scheduler.waiting.append(greedy := sequence([99] * 4, 37, shares_passes=False))
    device.step(100)
    device.scheduler.remove(greedy)
    assert device.run(sequence([*history, 1])) == 1


def test_sequences_that_will_not_grow_can_fill_the_pool():
    scheduler = Scheduler(4, 4, 100, 0)
    scheduler.waiting.extend(sequence([first], 50) for first in range(4))
    assert len(scheduler.schedule(100).admissions) == 4
