"""The scheduler, cache and page pool under random load."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scheduling import STOP, Bench, answer
from workers.engine.kv_cache import PagePool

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
        "tenant": st.sampled_from(["", "", "a", "b"]),
        "weight": st.sampled_from([1, 1, 3]),
        "cache_salt": st.sampled_from(["", "", "", "x"]),
        "alone": st.sampled_from([False] * 7 + [True]),
    }
)
LONGEST = 24 + 6 + 18


@st.composite
def benches(draw):
    page_size, step_tokens = draw(st.sampled_from([1, 2, 4, 16])), draw(st.integers(1, 40))
    window = draw(st.none() | st.integers(1, 20))
    longest = LONGEST if window is None else min(LONGEST, window + step_tokens + page_size)
    pages = -(-longest // page_size) + draw(st.sampled_from([0, 0, 1, 3, 50]))
    window_pages = None
    if window and draw(st.booleans()):  # in only some layers
        window_pages, pages = pages, -(-LONGEST // page_size) + draw(st.sampled_from([0, 3, 50]))
    max_batch, stages, share = (
        draw(st.integers(1, 8)),
        draw(st.integers(1, 3)),
        draw(st.sampled_from([True, True, False])),
    )
    bench = Bench(
        pages,
        page_size,
        window,
        max_batch,
        step_tokens,
        stages,
        share,
        draw(st.sampled_from([0, 3, 12])),
        draw(st.booleans()),
        None if window or not share else draw(st.sampled_from([None, None, 0, 1, 3, 30])),
        window_pages,
    )
    if draw(st.integers(0, 3)) == 0:
        most = draw(st.integers(1, 12))
        bench.fits = lambda batch: sum(chunk.size for chunk in batch) <= most
    return bench


@settings(max_examples=1000)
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
    flood["alone"] = False  # the gateway sends one of these at a time, after workers have died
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
    assert bench.computed.total() == 100 + 6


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


def test_steps_are_queued_ahead_while_a_prompt_waits_for_pages():
    bench = Bench(pages=20, ahead=True)
    talker = bench.add([1] * 20, 20)
    bench.add([0] * 70, 1)
    bench.step()
    assert [chunk.sequence for chunk in bench.in_flight[0]] == [talker]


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


def test_a_prompt_that_waits_for_pages_is_not_looked_up_at_every_step(monkeypatch):
    bench = Bench(pages=20)
    first = bench.add([0] * 40, 30)
    bench.step()
    second = bench.add([0] * 20 + [1] * 50, 2)
    bench.step()
    adopt, looked_up = bench.cache.adopt, []
    monkeypatch.setattr(bench.cache, "adopt", lambda sequence: looked_up.append(sequence) or adopt(sequence))
    for _ in range(20):
        bench.step()
    assert second in bench.scheduler.waiting and looked_up == []
    bench.drain()
    assert [bench.events[each]["ids"] for each in (first, second)] == [answer(each.request) for each in (first, second)]


def test_steps_are_still_queued_ahead_while_answers_end_and_prompts_arrive():
    bench = Bench(pages=200, ahead=True)
    talker, others = bench.add([1] * 5, 60), []
    for step in range(40):
        if step % 3 == 0:
            others.append(bench.add([0] * step + [1], 20, stop_ids=[STOP]))
        bench.step()
        assert bench.in_flight, "the device would be idle"
    assert sum(each.finish_reason == "stop" for each in others) > 3
    bench.drain()
    assert all(bench.events[each]["ids"] == answer(each.request) for each in (talker, *others))
