"""The scheduler, cache and page pool under random load.

The model here writes into each KV slot the whole prefix that led to it, and checks every slot that attention would
read. So a page that is shared wrongly, freed early or overwritten is caught at the step where it happens.
"""

import zlib
from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from workers.engine.cache import KVCache
from workers.engine.pages import SPARE_PAGE, PagePool
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Result, Sequence
from workers.protocol.messages import GenerateRequest, merge

STOP = 2


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 11 // 5  # mostly 0 and 1, so that prefixes often coincide


def answer(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_ids:
            break
    return tokens[len(request.prompt) :]


class Bench:
    def __init__(
        self,
        pages,
        page_size=4,
        window=None,
        max_batch=8,
        step_tokens=64,
        stages=1,
        share=True,
        free_rows=0,
        ahead=False,
    ):
        self.cache = KVCache(pages, page_size, window, share)
        self.scheduler = Scheduler(self.cache, max_batch, step_tokens, stages, free_rows)
        self.ahead = ahead and stages == 1
        self.slots = {}
        self.events = {}
        self.in_flight = deque()
        self.computed = 0

    def add(self, prompt, max_tokens, **fields):
        sequence = Sequence(GenerateRequest(prompt=prompt, max_tokens=max_tokens, **fields))
        self.events[sequence] = {}
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        while len(self.in_flight) < self.scheduler.stages and (batch := self.scheduler.schedule()):
            tokens = sum(chunk.stop - chunk.start for chunk in batch)
            assert tokens <= max(self.scheduler.step_tokens, self.scheduler.max_batch)
            self.in_flight.append(batch)
        if self.ahead and len(self.in_flight) == 1 and (batch := self.scheduler.schedule_after(self.in_flight[0])):
            assert all(self.in_flight[0][chunk.follows].sequence is chunk.sequence for chunk in batch)
            self.in_flight.append(batch)
        self.check_pages()
        if not self.in_flight:
            assert not self.scheduler.running and not self.scheduler.waiting, "stalled with work left"
            return False
        batch = self.in_flight.popleft()
        for sequence, event in self.scheduler.complete(batch, [self.compute(chunk) for chunk in batch]):
            assert "finish" not in self.events[sequence]
            merge(self.events[sequence], event)
        return True

    def drain(self):
        for _ in range(20_000):
            if not self.step():
                return
        raise AssertionError("never finished")

    def compute(self, chunk):
        sequence, size = chunk.sequence, self.cache.page_size
        self.computed += chunk.stop - chunk.start
        tokens = sequence.tokens + chunk.guesses
        for position in range(max(0, chunk.start - (self.cache.window or 10**9) + 1), chunk.stop):
            page = sequence.pages[position // size]
            assert page != SPARE_PAGE
            if position >= chunk.start:
                assert self.cache.pool.holders[page] == 1, "wrote to a shared page"
                self.slots[page, position % size] = tokens[: position + 1]
            assert self.slots[page, position % size] == tokens[: position + 1]
        ids = [next_token(chunk.history(at)) for at in chunk.logit_positions if at not in chunk.scores]
        return Result(ids, prompt_logprobs=[(position, []) for position in chunk.scores])

    def check_pages(self):
        pool = self.cache.pool
        held = Counter(page for each in self.events for page in each.pages if page != SPARE_PAGE)
        assert held == {page: count for page, count in enumerate(pool.holders) if count}
        assert len(held) + pool.free == pool.size
        assert len(self.scheduler.running) <= self.scheduler.max_batch


STEMS = [[0] * 24, [0, 1] * 12, [0] * 8 + [1] * 16]
prompts = st.builds(
    lambda stem, length, tail: stem[:length] + tail,
    st.sampled_from(STEMS),
    st.integers(1, 24),
    st.lists(st.integers(0, 1), max_size=6),
)
requests = st.fixed_dictionaries(
    {
        "prompt": prompts,
        "max_tokens": st.integers(0, 18),
        "stop_ids": st.sampled_from([[], [STOP]]),
        "score_prompt": st.sampled_from([False, False, False, True]),
    }
)
LONGEST = 24 + 6 + 18


@st.composite
def benches(draw):
    page_size, step_tokens = draw(st.sampled_from([1, 2, 4, 16])), draw(st.integers(1, 40))
    window = draw(st.none() | st.integers(1, 20))
    longest = LONGEST if window is None else min(LONGEST, window + step_tokens + page_size)
    pages = -(-longest // page_size) + draw(st.sampled_from([0, 0, 1, 3, 50]))
    max_batch, stages, share = (
        draw(st.integers(1, 8)),
        draw(st.integers(1, 3)),
        draw(st.sampled_from([True, True, False])),
    )
    return Bench(
        pages,
        page_size,
        window,
        max_batch,
        step_tokens,
        stages,
        share,
        draw(st.sampled_from([0, 3, 12])),
        draw(st.booleans()),
    )


@settings(max_examples=700)
@given(benches(), st.lists(st.tuples(requests, st.integers(0, 4), st.none() | st.integers(0, 40)), max_size=14))
def test_every_request_gets_its_own_answer_and_no_page_leaks(bench, arrivals):
    cancelled = set()
    for fields, steps, cancel in arrivals:
        bench.add(**fields)
        for _ in range(steps):
            bench.step()
        if cancel is not None and cancel < len(bench.events):
            cancelled.add(victim := list(bench.events)[cancel])
            bench.scheduler.remove(victim)
    bench.drain()

    assert bench.cache.pool.free == bench.cache.pool.size
    for sequence, event in bench.events.items():
        expected = answer(sequence.request)
        if sequence in cancelled:
            assert event.get("ids", []) == expected[: len(event.get("ids", []))]
            continue
        assert event["ids"] == expected
        assert event["finish"] == ("stop" if set(expected[-1:]) & set(sequence.request.stop_ids) else "length")
        assert event["cached_tokens"] < len(sequence.request.prompt)
        if sequence.request.score_prompt:
            assert [at for at, _ in event["prompt_logprobs"]] == list(range(len(sequence.request.prompt) - 1))


@settings(max_examples=150)
@given(benches(), requests, requests)
def test_no_request_starves_while_others_keep_arriving(bench, wanted, flood):
    for _ in range(3):
        bench.add(**flood)
    sequence = bench.add(**wanted)
    for _ in range(2 * 4 * LONGEST * bench.scheduler.stages):  # enough for the four of them, a token at a time
        if len(bench.scheduler.waiting) < 4:
            bench.add(**flood)
        bench.step()
        if sequence.finished:
            return
    raise AssertionError("starved")


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    bench = Bench(pages=200, step_tokens=30)
    for index in range(6):
        bench.add([1] * 100 + [index + 3], 1)
    bench.drain()
    assert bench.computed == 100 + 6


def test_running_answers_get_a_token_at_every_step_of_a_long_prompt():
    bench = Bench(pages=200, step_tokens=10)
    talker = bench.add([1], 100)
    bench.step()
    reader = bench.add([0] * 90, 1)
    while not reader.finished:
        before = talker.generated
        bench.step()
        assert talker.generated == before + 1
    assert talker.generated == 1 + 10


def test_pages_behind_the_window_are_freed_and_a_prefix_hit_needs_only_the_last_window():
    bench = Bench(pages=8, window=8, step_tokens=8)
    prompt = list(range(100))
    bench.add(prompt, 1)
    bench.drain()
    again = bench.add([*prompt, 7], 1)
    bench.drain()
    assert bench.events[again]["cached_tokens"] == 100


def test_the_least_recently_used_page_is_evicted_and_a_prefix_loses_its_end_first():
    pool = PagePool(4)
    old, new = [pool.allocate(), pool.allocate()], [pool.allocate(), pool.allocate()]
    for page in old + new:
        pool.publish(page, bytes([page]))
    pool.release(old)
    pool.release(new)
    assert [pool.allocate() for _ in range(3)] == [old[1], old[0], new[1]]
    assert [pool.find(bytes([page])) for page in old + new] == [None, None, new[0], None]
