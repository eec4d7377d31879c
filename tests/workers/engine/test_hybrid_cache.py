"""What snapshots and a windowed pool save. test_scheduler.py holds, under random load, that they are right."""

import random

import pytest

from tests.support.scheduling import Bench, answer
from workers.engine.hybrid_cache import TAIL


def text(length, seed):
    return random.Random(seed).choices(range(3, 200), k=length)


def ask(bench, *prompts, max_tokens=3):
    """How many of each prompt's tokens were cached."""
    sequences = [bench.add(prompt, max_tokens) for prompt in prompts]
    bench.drain()
    assert [bench.events[each]["ids"] for each in sequences] == [answer(each.request) for each in sequences]
    return [bench.events[each]["cached_tokens"] for each in sequences]


@pytest.fixture(params=[{}, {"ahead": True}, {"draft_budget": 8}], ids=["plain", "ahead", "drafts"])
def bench(request):
    return Bench(2000, page_size=16, max_batch=4, step_tokens=50, snapshots=16, **request.param)


def test_a_turn_goes_on_from_the_last_page_of_the_answer_before_it(bench):
    history = text(100, 0)
    for turn in range(20):  # far more pages than snapshots
        first = bench.add(history, 70)
        bench.drain()
        history = [*first.tokens, *text(30, turn)]
        assert ask(bench, history) == [(len(first.tokens) - 1) // 16 * 16]


@pytest.mark.parametrize("length", range(96, 113, 4))
def test_a_turn_that_drops_the_answer_and_the_templates_last_tokens_goes_on_from_the_prompt(bench, length):
    prompt = text(length, 0)
    ask(bench, prompt, max_tokens=400)
    assert ask(bench, prompt[:-TAIL] + text(40, 1)) == [(length - TAIL) // 16 * 16]


def test_prompts_that_come_together_compute_what_they_share_once(bench):
    prompts = [text(330, 0) + text(60, seed) for seed in range(1, 9)]  # half of them wait for a seat
    assert ask(bench, *prompts) == [0, *[320] * 7]


def test_prompts_that_come_in_turn_find_their_branch_from_the_third_on(bench):
    cached = [ask(bench, text(330, 0) + text(60, seed), max_tokens=40)[0] for seed in range(1, 30)]
    assert cached == [0, 0, *[320] * 27]


def test_a_long_prompt_leaves_the_snapshots_of_others(bench):
    ask(bench, text(100, 0))
    ask(bench, text(3000, 1))
    assert ask(bench, text(100, 0)) == [96]


def test_a_cancelled_prompt_goes_on_from_where_it_was(bench):
    sequence = bench.add(text(400, 0), 3)
    for _ in range(4):
        bench.step()
    bench.scheduler.remove(sequence)
    bench.drain()
    assert ask(bench, text(400, 0)) == [192]


def test_long_prompts_and_answers_leave_the_windows_that_later_prompts_need():
    bench = Bench(2000, page_size=16, window=40, step_tokens=50, window_pages=60)
    system, first = text(300, 0), text(500, 1)
    ask(bench, first, max_tokens=300)
    assert ask(bench, system + text(1000, 2)) + ask(bench, system + text(1000, 3)) == [0, 0]
    assert ask(bench, system + text(1000, 4), first[:-TAIL] + text(20, 5)) == [288, 480]
