"""A worker with an --idle-timeout. It sleeps by exiting, which alone gives back all of its memory and its GPU."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

import psutil

from gateway.config import ServerSettings
from gateway.fleet.client import WorkerClient, WorkerLost
from gateway.fleet.health import HealthMonitor
from gateway.fleet.worker import Rest, Worker
from gateway.supervisor.children import ending, in_own_thread, while_progressing
from gateway.supervisor.local import LONGEST_EXIT, LocalWorker, WorkerSpec
from gateway.supervisor.source import poll_until
from gateway.supervisor.turns import Turns
from workers.common.child import Child
from workers.common.errors import StartupError
from workers.common.fork_server import ForkServer
from workers.protocol.launch import Launch
from workers.protocol.messages import DrainRequest

log = logging.getLogger("baton")


class ForkServers:
    """The fork servers that make waking quick: one for each set of variables, since imports read them."""

    def __init__(self) -> None:
        self._servers: dict[frozenset[tuple[str, str]], ForkServer] = {}

    async def spawn(self, launch: Launch, patience: float) -> Child:
        """A process that waits for its launch, as `python -m workers run` does."""
        if sys.platform != "linux":  # elsewhere forks are missing, or unsafe
            return Child("workers", "run", env=launch.environment)
        key = frozenset(launch.environment.items())
        if key in self._servers and self._servers[key].child.process.poll() is not None:
            self._servers.pop(key).stop()
        if key not in self._servers:
            self._servers[key] = ForkServer("workers", "fork", launch.environment)
        server = self._servers[key]

        def fork() -> Child | StartupError:
            ended = StartupError("The process that starts workers has ended. See the server's log for its last words.")
            return server.fork(os.fsencode(launch.folder)) or ended

        return await while_progressing(server.child, in_own_thread(fork), patience, "Importing")

    def keep(self, launches: list[Launch]) -> None:
        """Stop those that none of these launches uses."""
        for key in self._servers.keys() - {frozenset(launch.environment.items()) for launch in launches}:
            self._servers.pop(key).stop()


class OnDemandWorker(LocalWorker):
    """A worker that has a process only during its turns. After a failure it sleeps too, until it is wanted."""

    def __init__(
        self,
        worker: Worker,
        spec: WorkerSpec,
        monitor: HealthMonitor,
        settings: Callable[[], ServerSettings],
        retry_first_start: bool,
        turns: Turns,
        forks: ForkServers,
    ) -> None:
        super().__init__(worker, spec, monitor, settings, retry_first_start)
        self.running: Launch | None = None  # that of its process, which may be older than `spec`
        self._turns = turns
        self._forks = forks

    async def _run_once(self) -> NoReturn:
        worker, reason = self.worker, self.worker.reason
        while True:
            if worker.handshake:
                worker.mark_asleep(reason)
                self._monitor.fleet.notify()
            async with self._turns.taking(worker, lambda: self.spec.launch) as turn:
                checked = worker.handshake.checked if worker.handshake and reason is None else None
                self.running = launch = self.spec.launch.model_copy(update={"checked": checked})
                try:
                    async with ending(await self._forks.spawn(launch, self._settings().load_timeout)) as child:
                        await self._let_exit(child, await self._serve(child, launch, turn.over))
                finally:
                    self.running = None
            log.info("%s: %s is asleep", worker.id, self.spec.name)
            reason = None

    async def _let_exit(self, child: Child, client: WorkerClient) -> None:
        """Give the process time to save what it would at any exit, and its ranks time to free their GPUs."""
        assert self.worker.rest is Rest.DOZING
        ranks: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            ranks = psutil.Process(child.process.pid).children() if self.spec.model.split == "tensor" else []
        try:
            async with asyncio.timeout(self._settings().shutdown_timeout + LONGEST_EXIT):
                with contextlib.closing(client), contextlib.suppress(WorkerLost):  # it may exit before it replies
                    await client.call("/drain", DrainRequest(action="exit"))
                await in_own_thread(child.process.wait)
                await poll_until(lambda: not any(map(_lives, ranks)))
        except TimeoutError:
            log.warning("%s has not exited after its --shutdown-timeout, so it is killed.", self.worker.id)


def _lives(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
