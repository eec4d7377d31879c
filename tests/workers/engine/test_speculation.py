"""A draft model beside the scheduler: its cache is checked as the served model's is, and time is made up."""

import random
import zlib

import pytest

from tests.support.scheduling import STOP, Bench, CheckingModel, answer
from workers.engine.drafter import Drafter, Guess
from workers.engine.hybrid_cache import HybridCache
from workers.engine.kv_cache import KVCache
from workers.engine.speculation import Speculator
from workers.engine.step import Entry, Slot

SEATS, PAGE = 3, 4


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class DraftModel:
    """It is right a share of the time, and knows when if it is `honest`."""

    def __init__(self, cache, clock, right, seconds, honest):
        self.checker = CheckingModel(cache, 2 * SEATS)
        self.clock, self.right, self.seconds, self.honest = clock, right, seconds, honest
        self.passes = self.tokens = 0

    def __call__(self, rows):
        tokens = sum(len(row.token_ids) for row in rows)
        self.passes, self.tokens = self.passes + 1, self.tokens + tokens
        self.clock.now += self.seconds * max(1, tokens / 16)
        return [self.guess(*row) for row in rows]

    def guess(self, shadow, span, token_ids):
        tokens = shadow.tokens + shadow.guesses
        entry = Entry(span, sampled=range(span.stop - 1, span.stop))
        (token,) = self.checker.compute(Slot(shadow.request, tokens), entry, iter(token_ids)).ids
        is_right = zlib.adler32(bytes(tokens)) * 7919 % 100 < 100 * self.right
        return Guess(token if is_right else 9, 0.95 if is_right or not self.honest else 0.05)


def drafting(right=0.8, seconds=0.05, row=0.02, honest=False, hybrid=False, draft_pages=400, context=10_000, **options):
    """A step takes a second, and `row` more for each row after the first."""
    bench, clock = Bench(**{"pages": 400, "draft_budget": 8} | options), Clock()
    cache = HybridCache(draft_pages, 2 * SEATS, 4, PAGE) if hybrid else KVCache(draft_pages, PAGE)
    bench.draft, bench.clock = DraftModel(cache, clock, right, seconds, honest), clock
    bench.scheduler.speculator = Speculator(Drafter(bench.draft, cache, SEATS, context, 48), clock)

    def timed(batch):
        clock.now += 1 + row * (sum(chunk.size for chunk in batch) - 1)
        return True

    bench.fits = timed
    return bench


@pytest.fixture
def no_copies(monkeypatch):
    monkeypatch.setattr("workers.engine.scheduler.draft", lambda *arguments: [])


def answered(bench, count=1, tokens=300, prompt=20):
    sequences = [bench.add([3 + index] * prompt, tokens) for index in range(count)]
    bench.drain()
    assert [bench.events[each]["ids"] for each in sequences] == [answer(each.request) for each in sequences]
    return bench.scheduler.stats()


SETUPS = {
    "plain": {},
    "ahead": {"ahead": True},
    "in stages": {"stages": 2},
    "few pages": {"pages": 30},
    "few pages for the draft": {"draft_pages": 16},
    "a short context for the draft": {"context": 40},
    "hybrids": {"hybrid": True, "snapshots": 32, "pages": 30},
    "windows": {"window": 8, "window_pages": 40, "step_tokens": 16},
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("seed", range(3))
def test_answers_and_both_caches_stay_right_whatever_comes_and_goes(setup, seed):
    bench, chance, cancelled = drafting(**SETUPS[setup]), random.Random(seed), set()
    for _ in range(150):
        if chance.random() < 0.15:
            prompt = [0, 1, 1] * chance.randrange(18) + chance.choices(range(2), k=chance.randrange(1, 9))
            bench.add(prompt, chance.randrange(1, 40), stop_ids=[STOP] * chance.randrange(2))
        if chance.random() < 0.03 and bench.scheduler.running:
            cancelled.add(sequence := chance.choice(bench.scheduler.running))
            bench.scheduler.remove(sequence)
        bench.step()
    bench.drain()
    for sequence in bench.events.keys() - cancelled:
        assert bench.events[sequence]["ids"] == answer(sequence.request)
    stats = bench.scheduler.stats()
    assert 0 < stats.model_accepted_tokens < stats.model_guessed_tokens <= stats.guessed_tokens
    assert bench.scheduler.speculator.drafter.cache.usage == 0


def test_a_good_draft_halves_the_time(no_copies):
    answered(bench := drafting())
    assert bench.clock.now < 300 / 2


@pytest.mark.parametrize("poor", [{"right": 0}, {"seconds": 1.2}, {"row": 1}], ids=["wrong", "slow", "costly rows"])
def test_guessing_that_does_not_pay_costs_under_three_percent(no_copies, poor):
    answered(bench := drafting(**poor), tokens=500, prompt=1)
    assert bench.clock.now < 1.03 * 500


def test_guessing_comes_back_once_it_pays_again(no_copies):
    answered(bench := drafting(right=0), tokens=150)
    bench.draft.right, before = 0.9, bench.clock.now
    answered(bench, tokens=300)
    assert bench.clock.now - before < 300 / 1.5


def test_a_doubtful_guess_ends_its_draft(no_copies):
    honest, blind = (drafting(right=0.6, row=0.1, honest=each) for each in (True, False))
    stats = answered(honest), answered(blind)
    assert stats[0].model_accepted_tokens > 0.9 * stats[0].model_guessed_tokens
    assert honest.clock.now < 0.9 * blind.clock.now


def test_a_full_batch_never_runs_the_draft():
    answered(bench := drafting(draft_budget=4, step_tokens=200), count=4, tokens=30)
    assert bench.draft.passes == 0


def test_a_shared_prompt_is_read_once(no_copies):
    answered(bench := drafting(), tokens=30, prompt=200)
    first = bench.draft.tokens
    answered(bench, tokens=30, prompt=200)
    assert first > 200 and bench.draft.tokens - first < first - 190


def test_a_long_prompt_is_not_read_for_a_short_answer(no_copies):
    answered(bench := drafting(seconds=0.3), tokens=10, prompt=100)  # which shows what reading costs
    before = bench.draft.tokens
    answered(bench, count=2, tokens=6, prompt=700)
    assert bench.draft.tokens - before < 200


def test_text_that_repeats_is_copied_and_not_guessed(monkeypatch):
    def copied(sequence, most, reach):
        return answer(sequence.request)[sequence.generated : -1][:most]

    monkeypatch.setattr("workers.engine.scheduler.draft", copied)
    stats = answered(bench := drafting(), tokens=200)
    assert stats.accepted_tokens > 160 and stats.model_guessed_tokens < 10 and bench.draft.passes < 30


def test_copies_that_are_always_wrong_stop_being_checked(monkeypatch):
    monkeypatch.setattr("workers.engine.scheduler.draft", lambda sequence, *_: [9] * (sequence.generated < 290))
    assert 0 < answered(Bench(pages=400, draft_budget=8)).guessed_tokens < 50


def test_a_draft_that_runs_out_of_memory_fails_no_request(no_copies):
    def fail(rows):
        raise RuntimeError("CUDA out of memory")

    bench = drafting()
    bench.scheduler.speculator.drafter.model = fail
    assert answered(bench, tokens=20).model_guessed_tokens == 0
