"""Decides when the workers that have an --idle-timeout sleep, and when they wake.

Those on one device share a pool of its memory. They wake in the order in which jobs began to wait for them. If the
first doesn't fit, the least recently used make way: they begin no more jobs, and sleep when their last one ends. One
that has woken first takes every job that waited for it, so none starves.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import NoReturn

from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Rest, Worker
from workers.protocol.launch import Launch

INTERVAL = 0.025  # seconds between decisions, which depend on too many things to be told of each

Sizes = dict[str, float]  # bytes, by device


@dataclass(eq=False)
class Turn:
    """One life of a worker's process, and the wait before it."""

    worker: Worker
    launch: Callable[[], Launch]  # which a reload may change
    queued: float = field(default_factory=time.monotonic)
    held: Sizes = field(default_factory=dict)
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def wanted_since(self) -> float:
        """A worker that has never loaded is wanted for its handshake."""
        return min(self.worker.waiters.values(), default=math.inf) if self.worker.handshake else self.queued

    @property
    def settled(self) -> bool:
        """Whether it is up, and has taken the jobs that woke it."""
        worker = self.worker
        return worker.rest is Rest.YIELDING or (worker.state == "ready" and not worker.dormant and not worker.waiters)


class Turns:
    """The turns under way, and those that are waited for."""

    def __init__(self, fleet: Fleet) -> None:
        self.pools: dict[str, int] = {}  # a device that has none is not shared
        self._fleet = fleet
        self._waiting: list[Turn] = []
        self._running: list[Turn] = []
        self._in_use = asyncio.Event()

    @property
    def overfull(self) -> bool:
        """Whether those awake hold more than their pool, which a reload has shrunk."""
        return bool(self._lacking({}, self._running))

    @contextlib.asynccontextmanager
    async def taking(self, worker: Worker, launch: Callable[[], Launch]) -> AsyncIterator[Turn]:
        """Wait until the worker is wanted and has room. The room is its own until the block ends."""
        self._waiting.append(turn := Turn(worker, launch))
        self._in_use.set()
        try:
            await turn.begun.wait()
            yield turn
        finally:
            (self._running if turn.begun.is_set() else self._waiting).remove(turn)

    async def run(self) -> NoReturn:
        await self._in_use.wait()
        while True:
            self.decide()
            await asyncio.sleep(INTERVAL)

    def decide(self) -> None:
        in_the_way = self._in_the_way({}, self._running)
        queued_for = self._wake_the_wanted(in_the_way)
        self._wake_replicas(queued_for)
        for turn in self._running:
            if not turn.settled:
                continue
            worker, must_go = turn.worker, turn in in_the_way
            expired = not worker.waiters and time.monotonic() - worker.last_used >= worker.idle_timeout
            if not worker.load and (must_go or expired):
                worker.doze()
                turn.over.set()
            elif must_go != worker.dormant:  # it is spared if the other model's jobs have hung up
                worker.set_yielding(must_go)
                self._fleet.notify()

    def _wake_the_wanted(self, in_the_way: list[Turn]) -> set[str]:
        """Begin the turns that fit, and add to `in_the_way` for the others. Returns the pools that those wait for."""
        queued_for: set[str] = set()
        coming = (turn.worker for turn in self._running if turn.worker.rest in (Rest.AWAKE, Rest.WAKING))
        served = {job for worker in coming for job in worker.waiters}
        wanted = [turn for turn in self._waiting if turn.wanted_since < math.inf]
        # Of a job's replicas, one that is staying comes first, and then one that fits.
        wanted.sort(key=lambda turn: (turn.wanted_since, turn.worker.retired, not self._fits(turn)))
        for turn in wanted:
            if turn.worker.handshake and served.issuperset(turn.worker.waiters):
                continue
            served.update(turn.worker.waiters)
            pools = self._needs(turn).keys() & self.pools.keys()
            if pools.isdisjoint(queued_for):
                if self._fits(turn):
                    self._begin(turn)
                    continue
                staying = [each for each in self._running if each not in in_the_way]
                in_the_way += self._in_the_way(self._needs(turn), staying)
            queued_for |= pools
        return queued_for

    def _wake_replicas(self, queued_for: set[str]) -> None:
        """Wake a replica where a model has more jobs than workers awake, if that takes no other's room."""
        for turn in list(self._waiting) if self._running else ():
            worker = turn.worker
            awake = [each.worker for each in self._running if each.worker.names[0] == worker.names[0]]
            jobs = sum(each.load for each in awake) + len(worker.waiters)
            helps = 0 < len(awake) < jobs and worker.on_call
            if helps and queued_for.isdisjoint(self._needs(turn)) and self._fits(turn):
                self._begin(turn)

    def _begin(self, turn: Turn) -> None:
        turn.held = self._needs(turn)
        self._waiting.remove(turn)
        self._running.append(turn)
        if turn.worker.handshake:
            turn.worker.wake()
        turn.begun.set()

    def _in_the_way(self, needs: Sizes, running: list[Turn]) -> list[Turn]:
        """Which of `running` must sleep for `needs` to fit. One with jobs counts as just used."""

        def reluctance(turn: Turn) -> tuple[bool, bool, bool, bool, float]:
            worker = turn.worker
            return not turn.over.is_set(), not turn.settled, worker.load > 0, not worker.dormant, worker.last_used

        staying, going = sorted(running, key=reluctance), []
        while lacking := self._lacking(needs, staying):
            going.append(next(turn for turn in staying if not lacking.isdisjoint(turn.held)))
            staying.remove(going[-1])
        for turn in reversed(going):  # a large one may have made a smaller one's going needless
            if not self._lacking(needs, [*staying, turn]):
                staying.append(turn)
        return [turn for turn in going if turn not in staying]

    def _needs(self, turn: Turn) -> Sizes:
        """With no share of a device, it takes all of it."""
        launch = turn.launch()
        shares, devices = launch.shares, launch.label.split("+")
        return {name: min(shares.get(name, math.inf), self.pools.get(name, math.inf)) for name in devices}

    def _fits(self, turn: Turn) -> bool:
        needs = self._needs(turn)
        return self._lacking(needs, self._running).isdisjoint(needs)

    def _lacking(self, needs: Sizes, running: list[Turn]) -> set[str]:
        held = {name: sum(turn.held.get(name, 0) for turn in running) for name in self.pools}
        return {name for name, pool in self.pools.items() if held[name] + needs.get(name, 0) > pool}
