"""SIGTERM on workers and on the gateway, and a worker that freezes."""

import asyncio
import base64
import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gateway.fleet.fleet import Fleet
from gateway.fleet.health import HealthMonitor
from gateway.fleet.worker import Worker
from tests.support.alphabet import ENDLESS, NATIVE_HANG, recital
from tests.support.fleets import AlphabetWorker, Recital, Traffic
from tests.support.servers import Server, eventually
from workers.protocol.messages import Health

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not psutil.POSIX, reason="needs signals")]


@contextlib.contextmanager
def gateway(*workers, flags=()):
    with contextlib.ExitStack() as stack:
        for worker in workers:
            stack.enter_context(worker)
        server = stack.enter_context(Server("gateway", *(f"--worker={each.url}" for each in workers), *flags))
        server.wait_for_workers()
        yield server


def busiest(workers):
    return max(workers, key=lambda worker: worker.health["stats"]["running"])


def test_a_worker_hands_the_answers_of_two_gateways_over_and_exits():
    workers = AlphabetWorker(), AlphabetWorker()
    with gateway(*workers) as one, Server("gateway", *(f"--worker={each.url}" for each in workers)) as two:
        two.wait_for_workers()
        assert [each["id"] for each in one.workers] == [each["id"] for each in two.workers] == [w.id for w in workers]
        answers = [Recital(server, ENDLESS, prompt=[token] * 9) for server in (one, two) for token in (1, 2, 3, 4)]
        with Traffic(one):
            (victim := busiest(workers)).process.terminate()
            assert victim.process.wait(60) == 0  # long before its answers or its grace time end
        (survivor,) = set(workers) - {victim}
        eventually(lambda: survivor.health["stats"]["running"] == len(answers))
        assert all(answer.is_reciting() for answer in answers)
        assert all("tokens: it is draining" in server.log for server in (one, two))


def test_the_last_worker_of_a_model_finishes_its_requests_while_new_ones_go_to_the_next_model():
    old, new = AlphabetWorker("lower"), AlphabetWorker("upper")
    with gateway(old, new) as server, ThreadPoolExecutor() as pool:
        # More choices than run at once: most of them begin after the signal.
        many = pool.submit(server.post, "/v1/completions", prompt=[[1]] * 3, n=100, max_tokens=100)
        eventually(lambda: old.health["stats"]["running"])
        old.process.terminate()
        eventually(lambda: "finishing" in (server.workers[0]["reason"] or ""))
        assert server.post("/v1/completions", prompt=[1], max_tokens=9)["choices"][0]["text"] == recital(9, "upper")
        assert [choice["text"] for choice in many.result()["choices"]] == [recital(100)] * 300
        assert old.process.wait(60) == 0


def test_a_worker_that_outlasts_its_grace_time_hands_over_to_its_successor():
    with gateway(old := AlphabetWorker(grace=1)) as server:
        answer = Recital(server, ENDLESS)
        port = int(old.url.rpartition(":")[2])
        old.process.terminate()
        assert old.process.wait(60) == 0
        assert server.http.get("/ready").status_code == 503
        with AlphabetWorker(port=port):
            assert answer.is_reciting()


def test_sigterm_is_seen_in_the_middle_of_a_native_step():
    with AlphabetWorker(grace=0.5) as worker, ThreadPoolExecutor() as pool:
        stream = pool.submit(worker.call, "POST", "/generate", json={"prompt": NATIVE_HANG, "max_tokens": 9})
        eventually(lambda: worker.health["stats"]["running"])
        time.sleep(0.1)  # for the step to leave Python
        worker.process.terminate()
        assert worker.process.wait(30) == 0 and '"moved":true' in stream.result().text


def test_a_draining_worker_finishes_an_encoders_call_and_refuses_the_next():
    body = {"inputs": [{"ids": [1]}]}
    with AlphabetWorker("encoder") as worker, ThreadPoolExecutor() as pool:
        begun = pool.submit(worker.call, "POST", "/infer", json=body)
        eventually(lambda: worker.health["stats"]["running"])
        worker.process.terminate()
        eventually(lambda: worker.health["state"] == "draining")
        assert worker.call("POST", "/infer", json=body).status_code == 503
        assert base64.b64decode(begun.result().json()["outputs"][0]) == b"done"
        assert worker.process.wait(60) == 0


def test_a_stopping_gateway_fails_ready_but_serves_and_fails_over_until_nothing_runs():
    workers = AlphabetWorker(), AlphabetWorker()
    with gateway(*workers, flags=["--shutdown-timeout", 600]) as server:
        answer = Recital(server, ENDLESS)
        server.process.terminate()
        eventually(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.get("/ready").json()["error"]["code"] == "shutting_down"
        busiest(workers).process.kill()
        assert answer.is_reciting()
        late = server.http.post("/v1/completions", json={"prompt": [1], "max_tokens": 9})
        assert (late.json()["choices"][0]["text"], late.headers["connection"]) == (recital(9), "close")
        answer.close()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log


def test_a_gateway_and_its_workers_are_signalled_together():
    workers = AlphabetWorker(), AlphabetWorker()
    with gateway(*workers) as server:
        answers = [Recital(server, 150, prompt=[token] * 9) for token in (1, 2, 3, 4)]
        for each in (server, *workers):
            each.process.terminate()
        assert server.post("/v1/completions", prompt=[1], max_tokens=9)["choices"][0]["text"] == recital(9)
        assert [answer.finish() for answer in answers] == [recital(150)] * 4
        assert [each.process.wait(60) for each in (server, *workers)] == [0, 0, 0]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_second_signal_ends_the_gateway_at_once(name):
    number = getattr(signal, name)
    with gateway(AlphabetWorker(), flags=["--shutdown-timeout", 600]) as server:
        answer = Recital(server, ENDLESS)
        server.process.send_signal(number)
        server.wait_for("Signal again")
        answer.read(5)
        server.process.send_signal(number)
        assert server.process.wait(60) == 128 + number and "Traceback" not in server.log


def test_a_frozen_worker_loses_its_answers_and_frees_them_when_it_thaws():
    workers = AlphabetWorker(), AlphabetWorker()
    with gateway(*workers, flags=["--worker-timeout", 2]) as server:
        answer = Recital(server, ENDLESS)
        (victim := busiest(workers)).process.send_signal(signal.SIGSTOP)
        assert answer.is_reciting()
        victim.process.send_signal(signal.SIGCONT)
        eventually(lambda: (stats := victim.health["stats"])["running"] == stats["kv_usage"] == 0)
        server.wait_for_workers()


def test_a_gateway_that_is_held_up_does_not_blame_its_worker():
    with gateway(worker := AlphabetWorker(), flags=["--worker-timeout", 2]) as server:
        answer = Recital(server, ENDLESS)
        worker.process.send_signal(signal.SIGSTOP)
        time.sleep(0.7)  # so that a health check is under way
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        server.process.send_signal(signal.SIGCONT)
        time.sleep(0.1)
        worker.process.send_signal(signal.SIGCONT)
        assert answer.is_reciting() and "is down" not in server.log and server.metric("failovers_total") == 0


def test_a_bug_that_one_request_meets_in_a_worker_fails_that_request_alone():
    with gateway(worker := AlphabetWorker()) as server:
        answer = Recital(server, ENDLESS)
        reply = server.http.post("/v1/completions", json={"prompt": "text, for which it has no tokenizer"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (500, "worker_error")
        assert server.workers[0]["state"] == "ready" and worker.log.count("A call to /encode failed") == 1
        assert answer.is_reciting() and server.metric("failovers_total") == 0


def test_a_worker_is_let_go_even_as_its_health_check_returns():
    class Client:
        calls = 0

        async def call(self, path, accept):
            self.calls += 1
            if self.calls == 1:
                self.watch.cancel()
            return Health(instance="a", pid=1, names=["a"], state="loading").model_dump()

    async def main():
        client = Client()
        client.watch = asyncio.create_task(HealthMonitor(Fleet(1), 60).watch(Worker("a"), client))
        await asyncio.wait([client.watch], timeout=5)
        assert client.watch.cancelled() and client.calls == 1

    asyncio.run(main())


def test_without_its_secret_a_worker_tells_only_its_state():
    with AlphabetWorker(env={"BATON_WORKER_SECRET": "between us"}) as worker, AlphabetWorker() as open_one:
        for headers in ({}, {"authorization": "Bearer between"}):
            for route in ("GET /handshake", "GET /tokenizer", "POST /encode", "POST /generate", "POST /infer"):
                assert worker.call(*route.split(), headers=headers).status_code == 401
            assert worker.call("POST", "/drain", json={"action": "hand_over"}, headers=headers).status_code == 401
            health = worker.call("GET", "/health", headers=headers)
            assert (health.status_code, set(health.json())) == (200, {"state", "withheld"})
        assert worker.health["names"] == ["abc"]
        assert open_one.call("GET", "/handshake", headers={"origin": "http://page.example"}).status_code == 403
