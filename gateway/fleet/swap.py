"""Replaces local workers one at a time, and puts the old ones back if a new one fails.

A new worker loads unlisted, so no request knows of it. If all the new ones fit beside the old, they take over together
at the end. Where one doesn't fit, those loaded so far take over, and an old worker drains and stops to make room.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from gateway.fleet.fleet import Outage
from gateway.fleet.health import Monitor
from gateway.fleet.local import LocalWorker, Order
from gateway.fleet.progress import say
from gateway.fleet.room import Room, held
from gateway.fleet.worker import Worker
from gateway.tasks import until
from workers.protocol.errors import StartupError
from workers.protocol.launch import Footprint


class Start(Protocol):
    def __call__(self, order: Order, *, insists: bool) -> LocalWorker: ...


class Swap:
    def __init__(self, monitor: Monitor, crew: list[LocalWorker], start: Start, room: Room) -> None:
        self._monitor = monitor
        self._fleet = monitor.fleet
        self._crew = crew
        self._start = start
        self._room = room
        self._started: list[LocalWorker] = []
        self._undo: list[Order] = []  # how to start again each worker that was stopped
        self._vacant: list[Worker] = []  # stopped, but listed so that requests for their models wait
        self._lost: list[str] = []

    async def run(
        self,
        new: list[Order],
        old: list[LocalWorker],
        kept: dict[LocalWorker, Order],
        patience: float,
        commit: Callable[[], None],
    ) -> None:
        """Each worker in `kept` comes with its place in the new plan, which may give it less memory."""
        staying = {each.order.name for each in self._crew if each not in old} | {order.name for order in new}
        outage = Outage(set(), {each.order.name for each in old} - staying, patience)
        with self._fleet.during(outage):
            try:
                await self._bring_in(new, old, dict(kept), outage)
                commit()
            except StartupError as error:
                await self._roll_back(outage)
                raise StartupError(" ".join([str(error), *self._lost])) from None
            self._take_over(old)
        await asyncio.gather(*map(self._stop, old))

    async def _roll_back(self, outage: Outage) -> None:
        say("Going back to the old config" if self._undo else "Keeping the old config")
        started, self._started = self._started, []
        for local in [each for each in started if not each.worker.listed]:
            started.remove(local)
            await self._stop(local)
        outage.dropped.clear()
        staying = {each.order.name for each in self._crew if each not in started} | {each.name for each in self._undo}
        outage.dropped.update({each.order.name for each in started} - staying)
        await self._bring_in(list(self._undo), started, {}, outage, restoring=True)
        self._take_over(started)
        await asyncio.gather(*map(self._stop, started))

    async def _bring_in(
        self,
        orders: list[Order],
        old: list[LocalWorker],
        kept: dict[LocalWorker, Order],
        outage: Outage,
        restoring: bool = False,
    ) -> None:
        """Load `orders`. Workers that stop to make room are taken off `old`."""
        pending = list(orders)
        while pending:
            order = pending[0]
            if victim := self._in_the_way(order, pending, old, kept):
                if victim in kept:
                    pending.insert(0, kept.pop(victim))  # it comes back, with a smaller KV cache
                else:
                    old.remove(victim)
                outage.names.update([victim.order.name, order.name])
                self._admit()
                self._undo.append(_as_measured(victim))
                await self._stop(victim, f" to make room for {order.name}")
                continue
            self._started.append(local := self._start(pending.pop(0), insists=restoring))
            say(f"{local.worker.id} is loading {order.model.model} on {order.launch.label}")
            try:
                await local.loaded()
            except StartupError as error:
                if not restoring:
                    raise
                self._lost.append(f"{order.name} could not be restored, and is being tried again: {error}")
            if outage.names and pending:  # requests may be waiting for it
                self._admit()

    def _in_the_way(
        self, order: Order, pending: list[Order], old: list[LocalWorker], kept: dict[LocalWorker, Order]
    ) -> LocalWorker | None:
        """Its own predecessor goes first. An unchanged worker goes only if it holds more than its new share."""
        lacking = self._room.lacking(order, old, pending)
        if victims := [each for each in old if lacking & (each.order.devices | held([each]).keys())]:
            return min(victims, key=lambda each: each.order.name != order.name)
        for local, planned in kept.items():
            shares = {planned.launch.labels.get(name, name): size for name, size in planned.launch.memory.items()}
            if any(held([local]).get(device, 0) > shares[device] for device in lacking & shares.keys()):
                return local
        return None

    def _admit(self) -> None:
        for local in self._started:
            local.worker.listed = True
        self._fleet.notify()

    def _take_over(self, old: list[LocalWorker]) -> None:
        """In one step, so that every request sees either the old models or the new."""
        for local in old:
            local.worker.listed, local.worker.retired = False, True
        while self._vacant:
            self._fleet.workers.remove(self._vacant.pop())
        self._monitor.forget_tokenizers()
        self._admit()

    async def _stop(self, local: LocalWorker, why: str = "") -> None:
        worker = local.worker
        used = worker.listed or worker.retired
        worker.retired = True
        if used:
            self._fleet.notify()
            say(f"{worker.id} is draining{why}")
            await until(lambda: not self._fleet.needs(worker))
        worker.mark_down("it is being replaced")
        await local.stop()
        self._crew.remove(local)
        others = {name for each in self._fleet.workers if each.listed and each is not worker for name in each.names}
        if worker.listed and not others >= set(worker.names):
            self._vacant.append(worker)
        else:
            self._fleet.workers.remove(worker)
            self._monitor.forget_tokenizers()
        if used:
            say(f"{worker.id} has stopped")


def _as_measured(local: LocalWorker) -> Order:
    """Its order, with the room that it is known to take."""
    limits = {device: each.limit for device, each in local.order.footprint.items()}
    footprint = {device: Footprint(size=size, limit=limits.get(device)) for device, size in held([local]).items()}
    return replace(local.order, footprint=footprint)
