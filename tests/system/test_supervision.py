"""`baton serve` replaces a worker however it ends or sticks. The processes are real; the models recite."""

import os
import signal
import time

import psutil
import pytest

from tests.support.alphabet import ENDLESS
from tests.support.fleets import Recital
from tests.support.servers import eventually, gone

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's signals and /proc")]


def successor(server, pid):
    return eventually(lambda: (now := server.workers[0]["pid"]) != pid and now)


def test_a_death_is_noticed_though_forks_hold_the_workers_pipe_and_sockets(site):
    site.mark("lower", "forks")
    site.write("worker_timeout = 600", a="lower")
    with site.serve() as server:
        answer, worker = Recital(server, ENDLESS), psutil.Process(server.workers[0]["pid"])
        first, second = worker.children()
        first.terminate()  # which is none of the worker's business
        eventually(lambda: gone(first))
        assert answer.is_reciting() and "is draining" not in server.log

        second.suspend()
        try:
            worker.kill()
            successor(server, worker.pid)
        finally:
            second.resume()
        eventually(lambda: gone(second))
        assert answer.is_reciting() and "The worker was killed" in server.log


def test_a_load_may_take_long_but_not_freeze(site):
    site.write("load_timeout = 0.5", a="lower")
    with site.serve() as server:
        answer, slow = Recital(server, ENDLESS), site.mark("lower", "slow")
        os.kill(first := server.workers[0]["pid"], signal.SIGKILL)
        os.kill(frozen := successor(server, first), signal.SIGSTOP)
        reading = successor(server, frozen)
        assert "Loading did nothing for 0.5 seconds" in server.log and not psutil.pid_exists(frozen)
        time.sleep(2.5)
        slow.unlink()
        assert answer.is_reciting() and server.workers[0]["pid"] == reading


@pytest.mark.parametrize(
    ("word", "seconds", "cause"),
    [("hangs", 0.5, "did nothing for 0.5 seconds"), ("spins", 0.1, "allocated nothing for 3 seconds")],
)
def test_a_first_load_that_sticks_ends_the_server_with_advice(site, word, seconds, cause):
    site.mark("lower", word)
    site.write(f"load_timeout = {seconds}", a="lower")
    with site.serve(wait=False) as server:
        assert server.process.wait(60) == 1
        assert cause in server.log and "--load-timeout" in server.log and "Traceback" not in server.log
