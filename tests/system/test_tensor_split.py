"""A served worker with --split tensor: its ranks are one worker, which ends whole and is replaced."""

import signal

import psutil
import pytest

from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow

ANSWER = {"prompt": [5, 6, 7], "max_tokens": 80, "temperature": 1, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--devices", "cpu+cpu,cpu+cpu", "--dtype", "float32", "--eager", "--step-timeout", 4]
    with Server("serve", tiny, *flags, env={"BATON_SPLIT": "tensor"}) as server:
        server.wait_for_workers()
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return server.post("/v1/completions", **ANSWER)["choices"][0]["text"]


def ranks_of(worker):
    return [psutil.Process(share["pid"]) for share in worker["placement"]]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_status_shows_each_rank_and_they_listen_only_on_loopback(server):
    worker = server.workers[0]
    assert worker["split"] == "tensor"
    assert [(share["rank"], share["device"]) for share in worker["placement"]] == [(0, "cpu"), (1, "cpu")]
    assert all(share["used_bytes"] > share["weight_bytes"] > 0 for share in worker["placement"])
    leader, follower = ranks_of(worker)
    assert (leader.pid, follower.ppid()) == (worker["pid"], worker["pid"])
    for rank in (leader, follower):
        assert {each.laddr.ip for each in rank.net_connections()} in ({"127.0.0.1"}, {"127.0.0.1", "::1"}, {"::1"})


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_when_a_follower_fails_all_ranks_end_and_the_answer_goes_on_elsewhere(server, expected, fault):
    server.wait_for_workers()
    failovers = server.metric("failovers_total")
    ranks = {worker["id"]: ranks_of(worker) for worker in server.workers}
    stream = server.stream("/v1/completions", **ANSWER)
    chunks = [next(stream)]
    for _, follower in ranks.values():  # at once, so that the answer can't end while we find out who has it
        follower.suspend()
    (victim,) = eventually(lambda: [worker["id"] for worker in server.workers if worker["running"]])
    for name, (_, follower) in ranks.items():
        follower.send_signal(fault if name == victim else signal.SIGCONT)
    chunks += stream
    assert "".join(choice["text"] for chunk in chunks for choice in chunk["choices"]) == expected
    assert server.metric("failovers_total") == failovers + 1
    eventually(lambda: all(map(has_ended, ranks[victim])))


def test_a_follower_outlasts_a_sigterm_but_not_rank_0(server):
    leader, follower = ranks_of(next(worker for worker in server.workers if worker["state"] == "ready"))
    follower.terminate()  # as systemd does, while rank 0 drains
    server.post("/v1/completions", **ANSWER | {"max_tokens": 3})
    assert not has_ended(follower)
    follower.suspend()  # so that it can't notice anything itself
    leader.kill()
    eventually(lambda: has_ended(follower))
