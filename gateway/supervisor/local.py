"""A worker on this machine: its process, and the restarts of it."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.config import ServerSettings
from gateway.fleet.client import WorkerClient
from gateway.fleet.health import HealthMonitor
from gateway.fleet.worker import Worker
from gateway.supervisor.children import ask, ending, first, last_error
from gateway.supervisor.progress import LOOKS
from gateway.supervisor.source import poll_until
from workers.common.child import Child
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.protocol.launch import Footprint, Launch, Plan, PlanRequest

log = logging.getLogger("baton")

FIRST_DELAY = 0.5  # seconds before a restart; it doubles at each failure
LONGEST_DELAY = 30.0
STABLE_AFTER = 60.0  # a worker that lived this long starts again from the first delay
LONGEST_EXIT = 5.0  # after its second signal
PLAN_TIMEOUTS = 10  # times --load-timeout, since the planner waits for the hub


@dataclass(frozen=True)
class WorkerSpec:
    """One worker of a plan: all that is needed to start it."""

    model: ModelSettings  # as the config has it
    stamp: str  # of its local files
    launch: Launch
    footprint: dict[str, Footprint]
    lora_stamps: dict[str, str] = field(default_factory=dict)  # of each adapter's source and local files

    @property
    def name(self) -> str:
        return self.model.served_name

    @property
    def devices(self) -> set[str]:
        return set(self.launch.label.split("+"))


class LocalWorker:
    """A worker's process, restarted from now until `stop`. It gives up if its first start fails, unless told not to."""

    def __init__(
        self,
        worker: Worker,
        spec: WorkerSpec,
        monitor: HealthMonitor,
        settings: Callable[[], ServerSettings],
        retry_first_start: bool = False,
    ) -> None:
        self.worker = worker
        self.adopt(spec)
        self._monitor = monitor
        self._settings = settings
        self._failure: StartupError | None = None
        self._task = asyncio.create_task(self._keep_running(retry_first_start))

    def adopt(self, spec: WorkerSpec) -> None:
        """Take the spec that its next process will start from."""
        self.spec = spec
        self.worker.idle_timeout = spec.model.idle_timeout

    async def loaded(self) -> None:
        """Wait for its first handshake. Raises StartupError if its first start fails."""
        await poll_until(lambda: self.worker.handshake or self._failure)
        if self.worker.handshake is None and self._failure:
            raise self._failure

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self.worker.exited(self.worker.reason or "its process has ended")

    async def _keep_running(self, retry_first_start: bool) -> None:
        worker, delay = self.worker, FIRST_DELAY
        while True:
            began = time.monotonic()
            try:
                await self._run_once()
            except StartupError as error:
                self._failure = error
            except Exception as error:
                log.exception("%s could not be run", worker.id)
                self._failure = StartupError(f"The worker could not be run: {error!r}.")
            drained = worker.signalled
            worker.exited("The worker has drained." if drained else str(self._failure))
            self._monitor.fleet.notify()  # jobs may be waiting for it to wake
            if worker.handshake is None and not retry_first_start:
                return
            if drained or time.monotonic() - began > STABLE_AFTER:
                delay = FIRST_DELAY
            log.warning("%s: %s Restarting it in %g s.", worker.id, worker.reason, delay)
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_DELAY)
            worker.restarts += 1

    async def _run_once(self) -> None:
        """One life of the process, which ends in a StartupError that says how."""
        async with ending(Child("workers", "run", env=self.spec.launch.environment)) as child:
            await self._serve(child, self.spec.launch, until=asyncio.Event())

    async def _serve(self, child: Child, launch: Launch, until: asyncio.Event) -> WorkerClient:
        """Load the model, and keep the process in use `until` an event. Raises StartupError if it ends sooner."""
        worker, secret = self.worker, secrets.token_urlsafe(32)
        if worker.listed or worker.restarts:  # otherwise the reload that started it has said this
            log.info("%s: loading %s on %s", worker.id, launch.settings.model, launch.label)
        worker.started(child.process.pid)
        order = {"launch": launch.model_dump(mode="json"), "secret": secret}
        report = await ask(child, order, self._settings().load_timeout, "Loading")
        with contextlib.closing(WorkerClient(f"http://127.0.0.1:{report['port']}", secret)) as client:
            watching = self._monitor.watch(worker, client, loaded=True)
            ends = last_error(child), self._until_stuck(), self._until_forsaken(), self._until_overdue(child)
            if isinstance(outcome := await first(child, watching, *ends, until.wait()), StartupError):
                raise outcome
        return client

    async def _until_stuck(self) -> StartupError:
        await self.worker.wait_until_stuck()
        return StartupError(f"The worker was ended because {self.worker.reason}.")

    async def _until_forsaken(self) -> StartupError:
        """Return when the worker stays down though its process lives, as when it has stopped listening."""
        looks = 0
        while looks < LOOKS:
            await asyncio.sleep(self._settings().load_timeout / LOOKS)
            looks = looks + 1 if self.worker.state == "down" else 0
        return StartupError(f"The worker was ended because it stayed down: {self.worker.reason}.")

    async def _until_overdue(self, child: Child) -> StartupError:
        """Return when the worker has had SIGTERM, and has outlasted its grace time."""
        await self.worker.wait_until_signalled()
        await asyncio.sleep(self._settings().shutdown_timeout)
        child.process.terminate()  # at a second signal it hands over what is left
        await asyncio.sleep(LONGEST_EXIT)
        log.warning("%s has not exited after its --shutdown-timeout, so it is killed.", self.worker.id)
        return StartupError("The worker outlasted its --shutdown-timeout.")


async def make_plan(request: PlanRequest, load_timeout: float) -> Plan:
    async with ending(Child("workers", "plan")) as child:
        order = request.model_dump(mode="json")
        return Plan.model_validate(await ask(child, order, PLAN_TIMEOUTS * load_timeout, "Fetching the model"))
