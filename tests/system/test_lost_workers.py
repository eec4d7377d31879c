"""When no worker can go on, an answer ends in an error: never a hang, and never a false `stop`."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted import ScriptedWorker
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow


def test_no_worker_comes_back():
    with ScriptedWorker(0.01) as worker, Server("gateway", "--worker", worker.url, "--failover-timeout", 0.5) as server:
        stream = server.stream("/v1/completions", prompt="count", max_tokens=4000)
        next(stream)
        worker.process.kill()
        *chunks, last = stream
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
        assert "within 0.5 seconds" in last["error"]["message"]
        refused = server.http.post("/v1/completions", json={"prompt": "a", "stream": True})
        assert refused.status_code == server.http.get("/ready").status_code == 503
        assert refused.headers["retry-after"]
        assert server.metric("worker_up") == 0


def test_a_worker_whose_steps_stop_is_down_though_it_answers_http():
    with (
        ScriptedWorker(env={"BATON_STEP_TIMEOUT": "1"}) as worker,
        Server("gateway", "--worker", worker.url, "--failover-timeout", 0.5) as server,
    ):
        assert server.http.post("/v1/completions", json={"prompt": "HANG!"}).status_code == 503
        assert "--step-timeout" in server.workers[0]["reason"]


def test_a_request_that_kills_workers_is_given_up_and_its_batch_mates_complete():
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(ScriptedWorker(0.3)) for _ in range(4)]
        server = stack.enter_context(Server("gateway", *(f"--worker={worker.url}" for worker in workers)))
        server.wait_for_workers()
        together = {"prompt_cache_key": "so that they meet again at each worker", "max_tokens": 20}
        mates = [server.stream("/v1/completions", prompt=f"«{name} goes on»", **together) for name in "abc"]
        texts = [next(mate)["choices"][0]["text"] for mate in mates]
        reply = server.http.post("/v1/completions", json={"prompt": "CRASH!", **together})
        assert (reply.status_code, reply.json()["error"]["code"]) == (500, "worker_lost")
        for name, text, mate in zip("abc", texts, mates, strict=True):
            assert text + "".join(chunk["choices"][0]["text"] for chunk in mate) == f" {name} goes on"
        assert server.metric("failovers_total") >= 2 + len(mates)
        assert sum(worker.process.poll() is None for worker in workers) == 1


def test_a_stopping_gateway_finishes_short_answers_and_fails_long_ones_in_openais_form():
    with (
        ScriptedWorker(0.02) as worker,
        Server("gateway", "--worker", worker.url, "--shutdown-timeout", 8) as server,
        ThreadPoolExecutor() as pool,
    ):
        plain = pool.submit(server.http.post, "/v1/completions", json={"prompt": "count", "max_tokens": 4000})
        eventually(lambda: server.workers[0]["running"])
        long, short = (server.stream("/v1/completions", prompt="count", max_tokens=count) for count in (4000, 20))
        next(long), next(short)
        server.process.terminate()
        assert list(short)[-1]["choices"][0]["finish_reason"] == "length"
        assert list(long)[-1]["error"]["code"] == plain.result().json()["error"]["code"] == "shutting_down"
        assert server.process.wait(60) == 0 and "Traceback" not in server.log
