"""A worker on this machine: its process, and the restarts of it."""

import asyncio
import contextlib
import logging
import os
import secrets
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import orjson

from gateway.fleet.client import WorkerClient
from gateway.fleet.health import Monitor
from gateway.fleet.worker import Worker
from gateway.tasks import cancel, race, until
from workers.protocol.errors import StartupError
from workers.protocol.launch import Footprint, Launch, Plan, PlanRequest
from workers.protocol.settings import ModelSettings

log = logging.getLogger("baton")

FIRST_DELAY = 0.5  # seconds before a restart; it doubles at each failure
LONGEST_DELAY = 30.0
STABLE_AFTER = 60.0  # a worker that lived this long starts again from the first delay
LONGEST_LOAD = 1800.0
LONGEST_EXIT = 5.0  # after its second signal


@dataclass(frozen=True)
class Order:
    """One worker of a plan."""

    model: ModelSettings  # as the config has it
    stamp: str  # of its local files
    launch: Launch
    footprint: dict[str, Footprint]

    @property
    def name(self) -> str:
        return self.model.served_name

    @property
    def devices(self) -> set[str]:
        return set(self.launch.label.split("+"))


class LocalWorker:
    """It runs from its creation until `stop`. Unless it `insists`, it gives up if its first start fails."""

    def __init__(
        self, worker: Worker, order: Order, monitor: Monitor, grace: Callable[[], float], insists: bool = False
    ) -> None:
        self.worker = worker
        self.order = order
        self._monitor = monitor
        self._grace = grace
        self._failure: StartupError | None = None
        self._task = asyncio.create_task(self._keep_running(insists))

    async def loaded(self) -> None:
        """Raises StartupError if its first start fails."""
        await until(lambda: self.worker.handshake or self._failure)
        if self.worker.handshake is None and self._failure:
            raise self._failure

    async def stop(self) -> None:
        await cancel(self._task)
        self.worker.pid = None

    async def _keep_running(self, insists: bool) -> None:
        worker, launch, delay = self.worker, self.order.launch, FIRST_DELAY
        while True:
            began = time.monotonic()
            if worker.listed or worker.restarts:  # otherwise the reload that started it has said this
                log.info("%s: loading %s on %s", worker.id, launch.settings.model, launch.label)
            try:
                await self._run_once()
            except StartupError as error:
                self._failure = error
            except Exception as error:
                log.exception("%s could not be run", worker.id)
                self._failure = StartupError(f"The worker could not be run: {error!r}.")
            drained, worker.pid, worker.signalled = worker.signalled, None, False
            worker.mark_down("The worker has drained." if drained else str(self._failure))
            if worker.handshake is None and not insists:
                return
            if drained or time.monotonic() - began > STABLE_AFTER:
                delay = FIRST_DELAY
            log.warning("%s: %s Restarting it in %g s.", worker.id, worker.reason, delay)
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_DELAY)
            worker.restarts += 1

    async def _run_once(self) -> NoReturn:
        """One life of the process, which ends in a StartupError that says how."""
        worker, launch, secret = self.worker, self.order.launch, secrets.token_urlsafe(32)
        orders = {"launch": launch.model_dump(mode="json"), "secret": secret}
        async with _child("run", orders, launch.environment) as process:
            worker.state, worker.reason, worker.pid = "loading", None, process.pid
            worker.stuck.clear()
            client = WorkerClient(f"http://127.0.0.1:{(await _report(process))['port']}", secret)
            try:
                watch = self._monitor.watch(worker, client)
                await race(_report(process), watch, worker.stuck.wait(), self._limit_load(), self._limit_drain(process))
                raise StartupError(f"The worker was ended because {worker.reason}.")
            finally:
                await client.close()

    async def _limit_load(self) -> None:
        """Someone is watching the server's start, but nobody would notice a later one that hangs."""
        watched = self.worker.listed and not self.worker.restarts
        await asyncio.sleep(LONGEST_LOAD)
        if self.worker.state != "loading" or watched:
            await asyncio.Event().wait()
        self.worker.mark_down(f"it was still loading after {LONGEST_LOAD:g} seconds")

    async def _limit_drain(self, process: asyncio.subprocess.Process) -> None:
        await until(lambda: self.worker.signalled, interval=0.5)
        await asyncio.sleep(self._grace())
        with contextlib.suppress(ProcessLookupError):
            process.terminate()  # at a second signal it hands over what is left
        await asyncio.sleep(LONGEST_EXIT)
        log.warning("%s has not exited after its --shutdown-timeout, so it is killed.", self.worker.id)


async def make_plan(request: PlanRequest) -> Plan:
    async with _child("plan", request.model_dump(mode="json")) as process:
        return Plan.model_validate(await _report(process))


@contextlib.asynccontextmanager
async def _child(
    job: str, orders: dict[str, Any], environment: dict[str, str] | None = None
) -> AsyncIterator[asyncio.subprocess.Process]:
    """`python -m workers`; -P stops a folder named `workers` in the current directory from standing in for it."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        "-m",
        "workers",
        job,
        stdin=pipe,
        stdout=pipe,
        env=os.environ | (environment or {}),
        limit=2**24,
    )
    try:
        assert process.stdin is not None
        process.stdin.write(orjson.dumps(orders) + b"\n")
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()  # a worker holds nothing that needs saving
        await process.wait()


async def _report(process: asyncio.subprocess.Process) -> dict[str, Any]:
    """The child's next report. Its death is raised as an error, like an error that it reports."""
    assert process.stdout is not None
    if line := await process.stdout.readline():
        report: dict[str, Any] = orjson.loads(line)
        if "error" in report:
            raise StartupError(report["error"])
        return report
    code = await process.wait()
    if code == -9:
        raise StartupError("The worker was killed. If nobody did that, memory ran out: set a lower --max-memory.")
    how = f"signal {-code}" if code < 0 else f"exit code {code}"
    raise StartupError(f"The worker ended with {how}. See the server's log for its last words.")
