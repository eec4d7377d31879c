"""Starts the local workers, restarts them when they die, and ends them."""

import asyncio
import contextlib
import logging
import os
import secrets
import sys
import time
from collections.abc import AsyncIterator
from typing import Any, NoReturn

import orjson

from gateway.fleet.client import WorkerClient
from gateway.fleet.health import Monitor
from gateway.fleet.worker import Worker
from gateway.tasks import race
from workers.protocol.errors import StartupError
from workers.protocol.settings import Launch, ModelSettings

log = logging.getLogger("baton")

FIRST_DELAY = 0.5
LONGEST_DELAY = 30.0
RELOAD_SECONDS = 1800.0
STABLE_AFTER = 60.0  # a worker that lived this long starts again from the first delay


async def supervise(models: list[ModelSettings], monitor: Monitor) -> None:
    """Runs until cancelled. Raises StartupError if a worker fails before it was ever ready."""
    log.info("Fetching %s", ", ".join(settings.model for settings in models))
    async with _child("plan", {"models": [settings.model_dump(mode="json") for settings in models]}) as process:
        launches = [Launch.model_validate(each) for each in (await _report(process))["launches"]]
    workers = [
        Worker(f"worker-{index}", [launch.settings.served_name, *launch.settings.aliases], launch.label)
        for index, launch in enumerate(launches)
    ]
    monitor.fleet.workers += workers
    await race(*(_keep_running(worker, launch, monitor) for worker, launch in zip(workers, launches, strict=True)))


async def _keep_running(worker: Worker, launch: Launch, monitor: Monitor) -> NoReturn:
    delay = FIRST_DELAY
    while True:
        began = time.monotonic()
        log.info("%s: loading %s on %s", worker.id, launch.settings.model, launch.label)
        try:
            await _run_once(worker, launch, monitor)
        except StartupError as error:
            if worker.handshake is None:
                raise
            worker.mark_down(str(error))
        if time.monotonic() - began > STABLE_AFTER:
            delay = FIRST_DELAY
        log.warning("%s: %s Restarting it in %g s.", worker.id, worker.reason, delay)
        worker.pid = None
        await asyncio.sleep(delay)
        delay = min(2 * delay, LONGEST_DELAY)
        worker.restarts += 1


async def _run_once(worker: Worker, launch: Launch, monitor: Monitor) -> None:
    """One life of a worker's process, which ends in a StartupError that says how."""
    secret = secrets.token_urlsafe(32)
    async with _child(
        "run", {"launch": launch.model_dump(mode="json"), "secret": secret}, launch.environment
    ) as process:
        worker.state, worker.reason, worker.pid = "loading", None, process.pid
        worker.stuck.clear()
        client = WorkerClient(f"http://127.0.0.1:{(await _report(process))['port']}", secret)
        try:
            await race(_report(process), monitor.watch(worker, client), worker.stuck.wait(), _load_deadline(worker))
            raise StartupError(f"The worker was ended because {worker.reason}.")
        finally:
            await client.close()


async def _load_deadline(worker: Worker) -> None:
    """Someone is watching the first start, but nobody would notice a restart that hangs."""
    await asyncio.sleep(RELOAD_SECONDS)
    if worker.state != "loading" or not worker.restarts:
        await asyncio.Event().wait()
    worker.mark_down(f"it was still loading after {RELOAD_SECONDS:g} seconds")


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
    raise StartupError(f"The worker ended with {f'signal {-code}' if code < 0 else f'exit code {code}'}.")
