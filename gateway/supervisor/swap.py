"""Replaces local workers one at a time, and puts the old ones back if a new one fails.

A new worker loads on standby, so no request knows of it. If all the new ones fit beside the old, they take over
together at the end. Where one doesn't fit, those loaded so far take over, and an old worker stops to make room.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Protocol

from gateway.fleet.fleet import Outage
from gateway.fleet.health import HealthMonitor
from gateway.fleet.worker import Membership, Worker
from gateway.supervisor.local import LocalWorker, WorkerSpec
from gateway.supervisor.memory import MemoryBudget, bytes_held
from gateway.supervisor.source import poll_until, report_progress
from workers.common.errors import StartupError
from workers.protocol.launch import Footprint


class StartWorker(Protocol):
    """Starts a worker on standby."""

    def __call__(self, spec: WorkerSpec, *, retry_first_start: bool) -> LocalWorker: ...


class Swap:
    """One reload's exchange of workers."""

    def __init__(
        self, monitor: HealthMonitor, workers: list[LocalWorker], start: StartWorker, budget: MemoryBudget
    ) -> None:
        self._monitor = monitor
        self._fleet = monitor.fleet
        self._workers = workers
        self._start = start
        self._budget = budget
        self._started: list[LocalWorker] = []
        self._undo: list[WorkerSpec] = []  # how to start again each worker that was stopped
        self._vacant: list[Worker] = []  # stopped, but listed so that requests for their models wait
        self._lost: list[str] = []

    @asynccontextmanager
    async def replacing(
        self, new: list[WorkerSpec], old: list[LocalWorker], kept: dict[LocalWorker, WorkerSpec], swap_timeout: float
    ) -> AsyncIterator[None]:
        """Load `new`, run the block, and stop `old`. `kept` has each other worker's place in the new plan."""
        staying = {each.spec.name for each in self._workers if each not in old} | {spec.name for spec in new}
        outage = Outage(set(), {each.spec.name for each in old} - staying, swap_timeout)
        with self._fleet.during(outage):
            try:
                await self._bring_in(new, old, dict(kept), outage)
                yield
            except StartupError as error:
                await self._roll_back(outage)
                raise StartupError(" ".join([str(error), *self._lost])) from None
            self._take_over(old)
        await asyncio.gather(*map(self._stop, old))

    async def _roll_back(self, outage: Outage) -> None:
        report_progress("Going back to the old config" if self._undo else "Keeping the old config")
        started, self._started = self._started, []
        for local in [each for each in started if not each.worker.listed]:
            started.remove(local)
            await self._stop(local)
        outage.dropped.clear()
        staying = {each.spec.name for each in self._workers if each not in started} | {each.name for each in self._undo}
        outage.dropped.update({each.spec.name for each in started} - staying)
        await self._bring_in(list(self._undo), started, {}, outage, restoring=True)
        self._take_over(started)
        await asyncio.gather(*map(self._stop, started))

    async def _bring_in(
        self,
        specs: list[WorkerSpec],
        old: list[LocalWorker],
        kept: dict[LocalWorker, WorkerSpec],
        outage: Outage,
        restoring: bool = False,
    ) -> None:
        """Load `specs`. Workers that stop to make room are taken off `old`."""
        pending = list(specs)
        while pending:
            spec = pending[0]
            if victim := self._in_the_way(spec, pending, old, kept):
                if victim in kept:
                    pending.insert(0, kept.pop(victim))  # it comes back, with a smaller KV cache
                else:
                    old.remove(victim)
                outage.names.update([victim.spec.name, spec.name])
                self._admit()
                self._undo.append(_as_measured(victim))
                await self._stop(victim, f" to make room for {spec.name}")
                continue
            self._started.append(local := self._start(pending.pop(0), retry_first_start=restoring))
            report_progress(f"{local.worker.id} is loading {spec.model.model} on {spec.launch.label}")
            try:
                await local.loaded()
            except StartupError as error:
                if not restoring:
                    raise
                self._lost.append(f"{spec.name} could not be restored, and is being tried again: {error}")
            if outage.names and pending:  # requests may be waiting for it
                self._admit()

    def _in_the_way(
        self, spec: WorkerSpec, pending: list[WorkerSpec], old: list[LocalWorker], kept: dict[LocalWorker, WorkerSpec]
    ) -> LocalWorker | None:
        """The worker to stop for `spec`: first its predecessor, and a kept one only if it exceeds its new share."""
        lacking = self._budget.lacking(spec, old, pending)
        if victims := [each for each in old if lacking & (each.spec.devices | bytes_held([each]).keys())]:
            return min(victims, key=lambda each: each.spec.name != spec.name)
        for local, planned in kept.items():
            shares = {} if local.worker.idle_timeout else planned.launch.shares  # one that sleeps makes way by itself
            if any(bytes_held([local]).get(device, 0) > shares[device] for device in lacking & shares.keys()):
                return local
        return None

    def _admit(self) -> None:
        for local in self._started:
            local.worker.admit()
        self._fleet.notify()

    def _take_over(self, old: list[LocalWorker]) -> None:
        """Switch in one step, so that every request sees either the old models or the new."""
        for local in old:
            local.worker.drop()
        while self._vacant:
            self._fleet.workers.remove(self._vacant.pop())
        self._monitor.forget_tokenizers()
        self._admit()

    async def _stop(self, local: LocalWorker, why: str = "") -> None:
        worker = local.worker
        used = worker.membership is not Membership.STANDBY
        worker.retire()
        if used:
            self._fleet.notify()
            report_progress(f"{worker.id} is draining{why}")
            await poll_until(lambda: not self._fleet.needs(worker))
        worker.mark_down("it is being replaced")
        await local.stop()
        self._workers.remove(local)
        others = {name for each in self._fleet.workers if each.listed and each is not worker for name in each.all_names}
        if worker.listed and not others >= set(worker.all_names):
            self._vacant.append(worker)
        else:
            self._fleet.workers.remove(worker)
            self._monitor.forget_tokenizers()
        if used:
            report_progress(f"{worker.id} has stopped")


def _as_measured(local: LocalWorker) -> WorkerSpec:
    """A worker's spec, with the memory that it is known to take."""
    limits = {device: each.limit for device, each in local.spec.footprint.items()}
    footprint = {device: Footprint(size=size, limit=limits.get(device)) for device, size in bytes_held([local]).items()}
    return replace(local.spec, footprint=footprint)
