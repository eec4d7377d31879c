"""A worker's state machine."""

import asyncio

import pytest

from gateway.fleet.client import Drained, WorkerLost
from gateway.fleet.worker import IllegalTransition, Worker
from workers.protocol.messages import Handshake

HANDSHAKE = Handshake.model_construct(fingerprint="f", max_context=9)


def ready(*transitions, standby=False):
    worker = Worker("a", ["model"], standby=standby)
    worker.client = object()
    worker.greeted(HANDSHAKE, "first")
    worker.mark_ready()
    for name in transitions:
        getattr(worker, name)()
    return worker


@pytest.mark.parametrize(
    ("standby", "transitions", "phase", "listed", "continues_answers"),
    [
        (False, "", "ready", True, True),
        (True, "", "loading", False, False),
        (True, "admit", "ready", True, True),
        (True, "admit admit", "ready", True, True),
        (True, "retire", "draining", False, True),
        (False, "retire", "draining", True, True),
        (False, "retire drop", "draining", False, True),
        (False, "drop retire", "draining", False, True),
        (False, "retire reinstate", "ready", True, True),
        (False, "drop reinstate", "ready", True, True),
        (False, "mark_signalled", "draining", True, True),
        (False, "mark_signalled retire reinstate", "draining", True, True),
        (False, "mark_signalled mark_draining", "draining", True, False),
        (False, "mark_loading", "loading", True, False),
    ],
)
def test_what_each_path_leaves_a_worker_good_for(standby, transitions, phase, listed, continues_answers):
    worker = ready(*transitions.split(), standby=standby)
    assert (worker.phase, worker.listed, worker.can_run("f", "model", 9)) == (phase, listed, continues_answers)
    assert worker.serving == (phase == "ready")


@pytest.mark.parametrize(
    ("standby", "transitions"),
    [(False, "retire admit"), (False, "drop admit"), (False, "reinstate"), (True, "reinstate")],
)
def test_a_move_that_is_not_allowed_changes_nothing(standby, transitions):
    *before, last = transitions.split()
    worker = ready(*before, standby=standby)
    was = worker.membership
    with pytest.raises(IllegalTransition, match=last):
        getattr(worker, last)()
    assert worker.membership is was


def test_a_worker_is_not_ready_before_its_handshake():
    with pytest.raises(IllegalTransition):
        Worker("a").mark_ready()


@pytest.mark.parametrize("name", ["state", "reason", "membership", "listed", "retired", "signalled"])
def test_nothing_else_can_assign_the_state(name):
    worker = ready()
    with pytest.raises(AttributeError):
        setattr(worker, name, getattr(worker, name))


def test_a_signal_belongs_to_one_process_and_a_retirement_to_all():
    restarted, replaced = ready("mark_signalled", "retire"), ready("mark_signalled")
    restarted.exited("It has drained.")
    assert (restarted.state, restarted.signalled, restarted.retired) == ("down", False, True)
    restarted.started(7)
    assert (restarted.state, restarted.reason, restarted.pid) == ("loading", None, 7)
    restarted.mark_ready()
    assert not restarted.serving and "finishing" in restarted.reason
    replaced.greeted(HANDSHAKE, "second")
    assert replaced.serving


def test_only_a_stuck_process_is_to_be_ended():
    async def is_stuck():
        waiting = asyncio.create_task(worker.wait_until_stuck())
        await asyncio.sleep(0)
        return not waiting.cancel()

    async def main():
        worker.mark_down("refused")
        assert not await is_stuck()
        worker.mark_stuck("frozen")
        assert await is_stuck() and (worker.state, worker.reason) == ("down", "frozen")
        worker.started(7)
        assert not await is_stuck()

    worker = ready()
    asyncio.run(main())


@pytest.mark.parametrize(("loss", "state"), [(WorkerLost, "down"), (Drained, "draining")])
def test_one_jobs_loss_spares_the_other_jobs_and_marking_down_ends_them(loss, state):
    async def other():
        async with worker.lease():
            await asyncio.Event().wait()

    async def main():
        running = asyncio.create_task(other())
        await asyncio.sleep(0)
        with pytest.raises(loss):
            async with worker.lease():
                raise loss("reset")
        await asyncio.sleep(0)
        assert (worker.state, worker.reason, worker.load) == (state, "reset", 1)
        worker.mark_down("frozen")
        with pytest.raises(WorkerLost, match="frozen"):
            await running
        assert worker.load == 0

    worker = ready()
    asyncio.run(main())
