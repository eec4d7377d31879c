"""Overload is refused at once, and a key that floods a model leaves room for the others."""

import asyncio
import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from gateway.access.admission import Admission
from gateway.access.keys import Caller, Key
from gateway.errors import ApiError
from gateway.fleet.fleet import Fleet
from tests.gateway.fleet.test_routing import add
from tests.support.scripted import ScriptedWorker
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow

KEYS = '[{"name": "a", "key": "a"}, {"name": "b", "key": "b", "weight": 3}]'
SEATS, QUEUE = 256, 4  # the scripted worker's seats


@pytest.fixture(scope="module")
def worker():
    with ScriptedWorker(0.2) as worker:
        yield worker


def opener(server, stack):
    def start(key, n):
        client = server.client.with_options(api_key=key)
        return stack.enter_context(
            client.completions.create(model="scripted", prompt="count", n=n, max_tokens=3000, stream=True)
        )

    return start


def test_a_full_queue_is_a_503_until_a_place_is_free(worker):
    with Server("gateway", "--worker", worker.url, "--max-queue", QUEUE) as server, contextlib.ExitStack() as stack:
        start = opener(server, stack)
        *_, last = (start("none", n) for n in (128, 128, QUEUE))
        with pytest.raises(openai.InternalServerError) as refused:
            start("none", 1)
        assert (refused.value.status_code, refused.value.code) == (503, "overloaded")
        assert refused.value.response.headers["retry-after"] == "1"
        eventually(lambda: [server.workers[0][name] for name in ("running", "waiting")] == [SEATS, QUEUE])
        last.close()
        eventually(lambda: server.workers[0]["waiting"] == 0)
        start("none", 1)


def test_a_burst_is_counted_by_its_answers_as_it_arrives(worker):
    with (
        Server("gateway", "--worker", worker.url, "--max-queue", 64, "--keys", KEYS) as server,
        contextlib.ExitStack() as stack,
        ThreadPoolExecutor(10) as pool,
    ):
        server.http.headers["authorization"] = "Bearer a"
        # A new schema keeps them all between admission and their first answer, while a checker starts.
        body = {"messages": [{"role": "user", "content": "count"}], "n": 128, "stream": True}
        body["response_format"] = {"type": "json_object"}
        request = server.http.build_request("POST", "/v1/chat/completions", json=body)
        replies = list(pool.map(lambda _: server.http.send(request, stream=True), range(10)))
        for reply in replies:
            stack.callback(reply.close)
        assert Counter(reply.status_code for reply in replies) == {200: 2, 429: 8}
        assert next(opener(server, stack)("b", 1)).choices


def test_a_request_that_is_larger_than_its_share_runs_a_share_at_a_time():
    async def places(key, answers):
        await admission.admit(caller := Caller(key), "model", ["generate"], answers)
        callers.append(caller)
        return caller.places

    add(fleet := Fleet(1), "worker").seats = 8
    admission, callers = Admission(fleet, max_queue=4), []
    assert [asyncio.run(places(Key(name), 100)) for name in "abc"] == [12, 6, 4]
    with pytest.raises(ApiError, match="22 answers under way, and no room for 3 more") as refused:
        asyncio.run(places(Key("d"), 3))
    assert refused.value.status == 503
    callers[0].held.close()
    assert asyncio.run(places(Key("d"), 3)) == 3


def test_a_flood_is_refused_while_another_key_is_served_and_takes_its_share_of_the_seats(worker):
    with (
        Server("gateway", "--worker", worker.url, "--max-queue", QUEUE, "--keys", KEYS) as server,
        contextlib.ExitStack() as stack,
    ):
        server.http.headers["authorization"] = "Bearer a"
        start = opener(server, stack)
        for n in (128, 128, QUEUE):
            start("a", n)
        eventually(lambda: server.workers[0]["running"] == SEATS)
        with pytest.raises(openai.RateLimitError, match="260 answers") as refused:
            start("a", 1)
        assert refused.value.code == "queue_full" and refused.value.response.headers["retry-after"] == "1"

        # None of the flood's answers has ended, so these run only because some of those made way.
        begun = set()
        for chunk in start("b", 128):
            begun.add(chunk.choices[0].index)
            if len(begun) == 128:
                break
        assert server.metric("request_success_total") == 0
        start("b", 67)  # which makes three quarters of the room
        with pytest.raises(openai.RateLimitError):
            start("b", 1)
