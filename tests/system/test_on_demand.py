"""--idle-timeout. The supervisor, planner, fork server and workers are real; most of the models recite."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.alphabet import ENDLESS, recital
from tests.support.fleets import Recital, Traffic
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.samples import sample
from tests.support.servers import Server, baton, eventually, gone
from workers.devices.host import memory

pytestmark = pytest.mark.slow

SOON, NEVER = "idle_timeout = 0.3", "idle_timeout = 1000"
THREE = {"a": "lower", "b": "upper", "c": "backwards"}


def room_for(count):
    """A setting that lets so many workers fit, with half of one to spare. Reciters don't take what they claim."""
    return f"kv_memory = {max(1, int(memory()[0] / (count + 0.5)) - 2**30)}"


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


def says(server, model=None):
    return server.post("/v1/completions", model=model, prompt=[1], max_tokens=3)["choices"][0]["text"]


def states(server):
    return {worker["model"]: worker["state"] for worker in server.workers}


def awake(server):
    return {worker["model"] for worker in server.workers if worker["state"] != "sleeping"}


def of(server, model):
    return next(worker for worker in server.workers if worker["model"] == model)


def reload(server, status=200):
    response = server.http.post("/admin/reload")
    assert response.status_code == status, response.text
    return response.json()


def test_a_sleeping_model_has_no_process_but_is_listed_and_ready(site):
    site.write(SOON, a="lower")
    with site.serve() as server:
        eventually(lambda: not awake(server))
        assert of(server, "a")["pid"] is None and server.http.get("/ready").status_code == 200
        (listed,) = server.http.get("/v1/models").json()["data"]
        assert (listed["id"], listed["max_model_len"]) == ("a", ENDLESS + 9)
        assert [server.metric(f"worker_{name}") for name in ("up", "asleep", "wakes_total")] == [1, 1, 0]
        assert "1 of 1, 1 asleep" in baton("status", "--url", server.url).stdout
        assert server.http.post("/v1/completions", json={"prompt": [999]}).status_code == 400  # which wakes nothing

        answer = Recital(server, 150)  # it takes far longer than the timeout
        process = psutil.Process(of(server, "a")["pid"])
        assert answer.finish() == recital(150)
        eventually(lambda: not awake(server))
        assert gone(process) and [of(server, "a")[name] for name in ("wakes", "restarts")] == [1, 0]
        assert server.metric("failovers_total") == 0 and "WARNING" not in server.log

        family = psutil.Process(server.process.pid).children(recursive=True)
    eventually(lambda: all(map(gone, family)))


def test_the_least_recently_used_makes_way(site):
    site.write(NEVER, room_for(2), **THREE)
    with site.serve() as server:
        for name, others in ("a", None), ("b", "a"), ("c", "b"), ("b", "c"), ("a", "b"):
            assert says(server, name) == recital(3, THREE[name])
            assert len(awake(server)) == 2 and awake(server) >= {name, others or name}


def test_a_turn_waits_for_the_answers_under_way_with_its_stream_kept_alive(site, pool):
    site.write(NEVER, room_for(1), "failover_timeout = 1", a="lower", b="upper")
    with site.serve() as server:
        long = Recital(server, ENDLESS, model="a")
        body = {"model": "b", "prompt": [1], "max_tokens": 3, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as waiting:
            lines = filter(None, waiting.iter_lines())
            eventually(lambda: of(server, "a")["making_way"])
            later = pool.submit(says, server, "a")
            assert next(lines) == ": waiting" and long.is_reciting() and not later.done()
            assert (of(server, "b")["state"], of(server, "b")["waiting"]) == ("sleeping", 1)
            long.close()
            chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "ABC"
        assert later.result() == "abc" and server.metric("failovers_total") == 0

        # One that hangs up wakes nothing, and lets go of those that it held back.
        long, wakes = Recital(server, ENDLESS, model="a"), of(server, "b")["wakes"]
        with server.http.stream("POST", "/v1/completions", json=body):
            eventually(lambda: of(server, "a")["making_way"])
            later = pool.submit(says, server, "a")
            eventually(lambda: of(server, "a")["waiting"])
        assert later.result() == "abc" and long.is_reciting() and of(server, "b")["wakes"] == wakes

        waiting = pool.submit(server.http.post, "/v1/completions", json=body | {"stream": False})
        eventually(lambda: of(server, "b")["waiting"])
        server.process.terminate()
        long.close()
        assert waiting.result().json()["choices"][0]["text"] == "ABC" and server.process.wait(60) == 0


def test_none_starves_under_constant_traffic(site):
    site.write(NEVER, room_for(1), **THREE)
    with site.serve() as server, Traffic(server, 3, model="a") as first, Traffic(server, 3, model="b") as second:
        for _ in range(2):
            assert says(server, "c") == "zyx" and len(awake(server)) <= 1
    assert {*first.texts} == {recital(30)} and {*second.texts} == {recital(30, "upper")}


def test_a_replica_wakes_when_the_others_are_busy(site):
    site.write(SOON, devices="cpu,cpu", a="lower")
    with site.serve() as server:
        eventually(lambda: not awake(server))
        first = Recital(server, ENDLESS)
        assert first.is_reciting() and sorted(each["state"] for each in server.workers) == ["ready", "sleeping"]
        os.kill(next(each["pid"] for each in server.workers if each["pid"]), signal.SIGKILL)
        eventually(lambda: server.metric("failovers_total"))
        assert first.is_reciting()
        second = Recital(server, ENDLESS)
        eventually(lambda: all(each["state"] == "ready" for each in server.workers))
        first.close()
        second.close()
        eventually(lambda: not awake(server))


def test_deaths_and_failed_wakes_harm_no_other_model(site, pool):
    site.write(NEVER, room_for(1), a="lower", b="upper")
    with site.serve() as server:
        assert says(server, "b") == "ABC"
        slow = site.mark("lower", "slow")
        waiting = pool.submit(says, server, "a")
        os.kill(eventually(lambda: of(server, "a")["pid"]), signal.SIGKILL)
        assert eventually(lambda: of(server, "a")["restarts"]) and not waiting.done()
        eventually(lambda: states(server)["a"] == "waking")
        slow.unlink()
        assert waiting.result() == "abc"

        if sys.platform == "linux":
            answer = Recital(server, ENDLESS, model="a")
            psutil.Process(of(server, "a")["pid"]).parent().kill()  # the fork server
            eventually(lambda: server.metric("failovers_total"))
            assert answer.is_reciting()
            answer.close()

        broken = site.mark("upper", "broken")
        refusal = server.http.post("/v1/completions", json={"model": "b", "prompt": [1]})
        assert refusal.status_code == 503 and "b could not be woken. The weights in upper are broken" in refusal.text
        assert says(server, "a") == "abc"
        broken.unlink()
        assert says(server, "b") == "ABC"


def test_reloads_while_models_sleep_and_wake(site, pool):
    tight = room_for(1)
    site.write(NEVER, tight, a="lower", b="upper")
    with site.serve() as server:
        site.write("idle_timeout = 999", tight, a="lower", b="upper")
        assert reload(server)["started"] == [] and of(server, "a")["idle_timeout"] == 999

        with Traffic(server, 1, model="a") as traffic:
            site.write(NEVER, tight, **THREE)
            assert reload(server)["models"] == list(THREE) and says(server, "c") == "zyx"
            broken = site.mark("upper", "broken")
            site.write(NEVER, tight, **THREE | {"c": "upper"})
            assert "broken" in reload(server, 409)["error"]["message"] and says(server, "c") == "zyx"
            broken.unlink()
        assert {*traffic.texts} == {recital(30)}

        slow = site.mark("upper", "slow")
        waiting = pool.submit(says, server, "b")
        eventually(lambda: states(server)["b"] == "waking")
        site.write(NEVER, tight, a="lower")
        removal = pool.submit(reload, server)
        eventually(lambda: "b" not in [each["id"] for each in server.http.get("/v1/models").json()["data"]])
        slow.unlink()
        assert waiting.result() == "ABC" and removal.result()["models"] == ["a"]

        site.write(a="backwards")  # one that never sleeps replaces one that is asleep
        reload(server)
        assert states(server) == {"a": "ready"} and says(server) == "zyx"
        assert [each.pid for each in psutil.Process(server.process.pid).children(True)] == [of(server, "a")["pid"]]


@pytest.mark.parametrize("flags", [[], ["--devices", "cpu+cpu", "--split", "tensor"]], ids=["whole", "split"])
def test_a_real_model_answers_as_transformers_does_after_a_sleep(tmp_path, flags):
    model, prompt = save_tiny(tmp_path), random_prompt(20)
    with Server("serve", tmp_path, "--idle-timeout", 0.5, "--dtype", "float32", *flags) as server:
        eventually(lambda: not awake(server))
        assert len(psutil.Process(server.process.pid).children(recursive=True)) <= 1  # the fork server
        body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
        expected = server.post("/detokenize", tokens=prompt + greedy(model, prompt, 12))["prompt"]
        assert server.post("/v1/completions", echo=True, **body)["choices"][0]["text"] == expected
        assert server.metric("worker_wakes_total") == 1 and "repeats the imports" not in server.log
        if flags:
            return
        assert server.log.count("warm-up:") == 1  # the wake left out the checks

        # Other weights in the same place are another model, which is checked, and answers no request of the old one.
        eventually(lambda: not awake(server))
        model = save_tiny(tmp_path, seed=1)
        refusal = server.http.post("/v1/completions", json=body)
        assert "has woken with other files" in refusal.text and server.log.count("warm-up:") == 2
        expected = server.post("/detokenize", tokens=prompt + greedy(model, prompt, 12))["prompt"]
        assert server.post("/v1/completions", echo=True, **body)["choices"][0]["text"] == expected


def test_a_gguf_model_finds_its_prefixes_on_disk_after_a_sleep(tmp_path):
    flags = "--idle-timeout", 0.5, "--kv-dir", tmp_path / "kv"
    body = {"prompt": [*range(5, 55)], "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    with Server("serve", sample("llama3", tmp_path), *flags) as server:
        replies = []
        for _ in range(2):
            eventually(lambda: not awake(server))
            replies.append(server.post("/v1/completions", **body))
        assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies] == [0, 48]
        assert replies[0]["choices"] == replies[1]["choices"] and server.log.count("warm-up:") == 1


@pytest.mark.parametrize("command", [["worker"], ["compose", "--gpus", "0"]], ids=lambda command: command[0])
def test_workers_that_no_gateway_could_wake_refuse_it(command):
    done = baton(*command, "--idle-timeout", 5)
    assert done.returncode == 1 and "only `baton serve` can start the next" in done.stderr
