"""Tenants share a worker's tokens by weight, and running out of memory shrinks its steps."""

import itertools

import pytest

from tests.support.scheduling import Bench, answer
from workers.engine.encoder import Batcher, Job
from workers.protocol.messages import InferRequest, Input

numbers = itertools.count()


def fresh(length):
    """A prompt that shares no page with another."""
    return [*divmod(next(numbers) % 65536, 256), *[0] * (length - 2)]


def flood(bench, steps, **tenants):
    for _ in range(steps):
        for tenant, (weight, length, max_tokens) in tenants.items():
            while len(bench.scheduler.waiting.lines.get(tenant, ())) < 10:
                bench.add(fresh(length), max_tokens, tenant=tenant, weight=weight)
        bench.step()
        bench.events = {each: event for each, event in bench.events.items() if not each.finished}


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("shapes", [((8, 8), (8, 8)), ((60, 2), (4, 30)), ((4, 30), (60, 2))])
@pytest.mark.parametrize("weight", [1, 3])
def test_two_floods_get_tokens_by_weight_whatever_their_shapes(weight, shapes, ahead):
    bench = Bench(pages=400, step_tokens=32, ahead=ahead)
    flood(bench, 600, a=(weight, *shapes[0]), b=(1, *shapes[1]))
    assert bench.computed["a"] / bench.computed["b"] == pytest.approx(weight, rel=0.1)


def test_a_tenant_that_asked_for_little_has_saved_up_no_claim():
    bench = Bench(pages=900, step_tokens=32)
    bench.add(fresh(4), 400, tenant="b")
    flood(bench, 300, a=(1, 8, 8))
    bench.computed.clear()
    flood(bench, 200, a=(1, 8, 8), b=(1, 8, 8))
    assert bench.computed["a"] / bench.computed["b"] == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("pages", [400, 40])  # short of seats, and short of pages
@pytest.mark.parametrize("ahead", [False, True])
def test_a_newcomer_gets_its_first_token_at_once_though_a_flood_holds_the_worker(pages, ahead):
    bench = Bench(pages=pages, step_tokens=32, ahead=ahead)
    flood(bench, 20, a=(1, 20, 100))
    before = bench.computed["a"]
    newcomer = bench.add(fresh(30), 5, tenant="b")
    for _ in range(1 + ahead):
        bench.step()
    assert newcomer.generated
    assert bench.computed["a"] - before <= ahead * 8


def test_prefixes_are_shared_only_under_one_salt():
    bench = Bench(pages=99)
    hits = []
    for salt in "aba":
        sequence = bench.add([1] * 41, 1, cache_salt=salt)
        bench.drain()
        hits.append(bench.events[sequence]["cached_tokens"])
    assert hits == [0, 0, 40]


def test_an_encoder_shares_by_weight_however_many_requests_a_tenant_sends():
    batcher = Batcher(max_batch=4, step_tokens=99, max_padding=0)
    for tenant, weight, requests in (("a", 1, 50), ("b", 3, 1)):
        for _ in range(requests):
            batcher.add(Job(InferRequest(inputs=[Input(ids=[1])] * (400 // requests), tenant=tenant, weight=weight)))
    served = [item.job.request.tenant for _ in range(40) for item in batcher.schedule()]
    assert (served.count("a"), served.count("b")) == (40, 120)


def test_steps_shrink_while_memory_is_short_and_grow_back():
    bench = Bench(pages=400)
    bench.fits = lambda batch: len(batch) <= 3
    sequences = [bench.add(fresh(9), 20) for _ in range(8)]
    bench.drain()
    assert [bench.events[each]["ids"] for each in sequences] == [answer(each.request) for each in sequences]
    assert 0 < bench.scheduler.stats().out_of_memory < 10
    bench.fits = lambda batch: True
    flood(bench, 600, a=(1, 8, 8))
    assert (bench.scheduler.limits.sequences, bench.scheduler.limits.tokens) == (8, 64)


def test_a_request_that_never_fits_fails_alone():
    bench = Bench(pages=400)
    first, hog, last = (bench.add(fresh(9), 20) for _ in range(3))
    bench.fits = lambda batch: all(chunk.sequence is not hog for chunk in batch)
    bench.drain()
    assert "out of memory" in bench.events[hog]["error"]
    assert [bench.events[each]["ids"] for each in (first, last)] == [answer(first.request), answer(last.request)]


def test_a_small_step_is_not_failed_for_the_memory_that_another_stage_holds():
    bench = Bench(pages=400, stages=2)
    small, large = bench.add([1], 5), bench.add(fresh(60), 5)
    bench.fits = lambda batch: (
        sum(chunk.stop - chunk.start for each in (batch, *bench.in_flight) for chunk in each) < 40
    )
    bench.drain()
    assert [bench.events[each].get("ids") for each in (small, large)] == [answer(small.request), answer(large.request)]


def test_an_answer_that_made_way_does_not_take_its_seat_back_at_once():
    bench = Bench(pages=400, max_batch=4, step_tokens=512)
    for _ in range(3):
        bench.add(fresh(4), 200, tenant="a")
    bench.add(fresh(400), 1, tenant="gone")  # it leaves a high count, at which the newcomer starts
    bench.add(fresh(4), 200, tenant="a")
    for _ in range(5):
        bench.step()
    newcomer = bench.add(fresh(4), 5, tenant="b")
    bench.step()
    assert newcomer.generated and bench.scheduler.stats().preemptions == 1


def test_no_answer_rests_for_a_prompt_that_has_no_seat():
    bench = Bench(pages=400, max_batch=2)
    answers = [bench.add(fresh(4), 50, tenant=tenant) for tenant in "ab"]
    bench.step()
    for tenant in "aac":
        bench.add(fresh(4), 5, tenant=tenant)
    for _ in range(20):
        bench.step()
    assert [each.generated for each in answers] == [21, 21]


def test_right_drafts_count_towards_a_share():
    bench = Bench(pages=400, draft_budget=12)
    sequence = bench.add([0, 1] * 12, 200, tenant="a")
    bench.drain()
    assert bench.scheduler.stats().accepted_tokens
    assert bench.scheduler.shares.served["a"] == len(sequence.tokens) - 1
