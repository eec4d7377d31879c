"""Ann floods a real gateway, and Bob is served meanwhile. Also what becomes of a grammar whose checker is killed."""

import asyncio
import itertools
import json
import os
import select
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import psutil
import pytest

from gateway.errors import ApiError
from gateway.text.grammar import rules
from tests.support.scripted import ScriptedWorker
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def server():
    keys = json.dumps([{"name": name, "key": name} for name in ("ann", "bob")])
    with ScriptedWorker() as worker, Server("gateway", "--worker", worker.url, "--keys", keys) as server:
        yield server


def send(server, key, path, body):
    reply = server.http.post(path, content=json.dumps(body), headers={"x-api-key": key})
    assert reply.status_code == 200, reply.text


def send_new_schema(server, key):
    body = {"prompt": "«1»", "structured_outputs": {"json": {"const": next(NUMBERS)}}}
    send(server, key, "/v1/completions", body)


def has_a_question(checker):
    pipe = os.open(f"/proc/{checker.pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK)
    try:
        return bool(select.select([pipe], [], [], 0)[0])
    finally:
        os.close(pipe)


@pytest.mark.skipif(sys.platform != "linux", reason="looks into a pipe through /proc")
def test_a_schema_passes_another_keys_backlog_whose_checkers_are_then_killed_at_no_cost(server):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send_new_schema, [server] * 8, ["ann"] * 8))
        checkers = psutil.Process(server.process.pid).children()
        assert len(checkers) == 2
        for checker in checkers:
            checker.suspend()
        try:
            eventually(lambda: all(checker.status() == psutil.STATUS_STOPPED for checker in checkers))
            flood = [pool.submit(send_new_schema, server, "ann") for _ in range(8)]
            eventually(lambda: all(map(has_a_question, checkers)))
            send_new_schema(server, "bob")
            assert not any(each.done() for each in flood)
        finally:
            for checker in checkers:
                checker.kill()
        for each in flood:
            each.result()


@pytest.mark.parametrize(
    ("large", "smaller"),
    [
        ({"prompt": "word " * 24_000}, {"prompt": "word " * 4000}),  # the tokenizer's long lane
        ({"prompt": "a", "padding": "\ud83e" * 150_000}, {"prompt": "a", "padding": "a" * 2**18}),  # mending a body
    ],
    ids=["prompts", "bodies"],
)
def test_a_long_request_passes_another_keys_backlog(server, large, smaller):
    with ThreadPoolExecutor(16) as pool:
        flood = [pool.submit(send, server, "ann", "/tokenize", large) for _ in range(16)]
        next(as_completed(flood))
        send(server, "bob", "/tokenize", smaller)
        assert sum(not each.done() for each in flood) >= 8
        for each in flood:
            each.result()


@pytest.fixture
def sabotage(monkeypatch):
    """Things to do to a checker, one before each of the next questions."""
    actions, ask, checker = [], rules.Child.ask, rules._Checker()

    def ask_after_action(child, question):
        if actions:
            getattr(psutil.Process(child.process.pid), actions.pop(0))()
        return ask(child, question)

    monkeypatch.setattr(rules.Child, "ask", ask_after_action)
    monkeypatch.setattr(rules, "_CHECKER", checker)
    yield actions
    checker.close()


def test_a_checker_that_is_killed_again_gives_a_503_that_is_not_remembered(sabotage):
    sabotage += ["terminate", "kill"]
    with pytest.raises(ApiError, match="was killed") as caught:
        asyncio.run(rules.json_rule({"const": 1}, "field"))
    assert caught.value.status == 503
    assert asyncio.run(rules.json_rule({"const": 1}, "field"))


def test_a_frozen_checker_is_replaced(sabotage, monkeypatch):
    asyncio.run(rules.json_rule({"const": 1}, "field"))
    timer, limits = rules.threading.Timer, iter([0.1])  # only the frozen one gets a short limit
    monkeypatch.setattr(rules.threading, "Timer", lambda seconds, action: timer(next(limits, seconds), action))
    sabotage += ["suspend"]
    assert asyncio.run(rules.json_rule({"const": 2}, "field")) and not sabotage
