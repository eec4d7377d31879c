"""`baton serve --devices cpu,cpu`: routing, metrics, and real workers that are killed and frozen."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow

LONG = {"prompt": "the", "max_tokens": 600, "ignore_eos": True, "seed": 3, "top_p": 0.9, "frequency_penalty": 0.3}
SERIES = [
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "prompt_tokens_total",
    "generation_tokens_total",
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
    "num_preemptions_total",
]


@pytest.fixture(scope="module")
def pair(tiny):
    with Server("serve", tiny, "--devices", "cpu,cpu", "--dtype", "float32", "--worker-timeout", 5) as server:
        yield server


@pytest.fixture
def server(pair):
    pair.wait_for_workers()
    return pair


def busy(server):
    return [worker for worker in server.workers if worker["running"]]


def test_start_up_says_where_the_model_is_and_what_to_try(server, tiny):
    assert f"worker-1: {tiny} is on cpu" in server.log
    assert f"curl -N {server.url}/v1/chat/completions" in server.log
    for worker in server.workers:
        expected = {"model": str(tiny), "state": "ready", "device_map": {"": "cpu"}, "dtype": "float32", "waiting": 0}
        assert expected.items() <= worker.items()


@pytest.mark.skipif(not psutil.LINUX or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores")
def test_the_workers_split_the_cores(server):
    first, second = (set(psutil.Process(worker["pid"]).cpu_affinity()) for worker in server.workers)
    assert first and second and not first & second


def test_work_goes_to_the_least_loaded_worker(server):
    with contextlib.ExitStack() as streams:
        for _ in range(4):
            next(
                streams.enter_context(
                    contextlib.closing(server.stream("/v1/completions", **LONG | {"max_tokens": 4000}))
                )
            )
        assert [worker["running"] for worker in server.workers] == [2, 2]
    eventually(lambda: not busy(server))


def test_a_cache_key_keeps_requests_together(server):
    before = [server.metric("prompt_tokens_total", worker=worker["id"]) for worker in server.workers]
    server.post("/v1/completions", prompt=[[5], [6], [7], [8]], max_tokens=5, prompt_cache_key="chat-1")
    after = [server.metric("prompt_tokens_total", worker=worker["id"]) for worker in server.workers]
    assert sorted(new - old for old, new in zip(before, after, strict=True)) == [0, 4]


def test_one_metrics_page_counts_every_worker(server):
    names = ["generation_tokens_total", "prompt_tokens_total", "request_success_total"]
    names += [f"{name}_seconds_count" for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time")]
    names += ["inter_token_latency_seconds_count"]
    before = [server.metric(name) for name in names]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: server.post("/v1/completions", prompt=[5] * 7, max_tokens=20, ignore_eos=True), "ab"))
    *grown, gaps = [server.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert grown == [40, 14, 2, 2, 2, 2] and gaps == 38
    lines = server.http.get("/metrics").text.splitlines()
    for name in SERIES:
        for worker in ("worker-0", "worker-1"):
            assert any(line.startswith(f"baton_{name}{{") and f'worker="{worker}"' in line for line in lines)


@pytest.mark.skipif(not psutil.POSIX, reason="needs signals")
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_an_answer_goes_on_when_its_worker_is_lost_and_the_worker_comes_back(server, fault):
    expected = server.post("/v1/completions", **LONG)["choices"][0]["text"]
    failovers = server.metric("failovers_total")
    stream = server.stream("/v1/completions", **LONG, stream_options={"include_usage": True})
    chunks = [next(stream)]
    (victim,) = busy(server)
    os.kill(victim["pid"], getattr(signal, fault))
    *chunks, last = [*chunks, *stream]

    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
    assert last["usage"]["completion_tokens"] == LONG["max_tokens"]
    assert server.metric("failovers_total") == failovers + 1
    assert server.http.get("/ready").status_code == 200
    server.wait_for_workers()
    assert not psutil.pid_exists(victim["pid"])
    assert next(each for each in server.workers if each["id"] == victim["id"])["restarts"] == victim["restarts"] + 1
