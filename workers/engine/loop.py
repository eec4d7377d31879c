"""The step loop. One thread owns the scheduler; other threads talk to it through a queue."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import NoReturn, Protocol

from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Chunk, Result, Sequence
from workers.protocol.messages import Event


class Runner(Protocol):
    def run(self, batch: list[Chunk]) -> list[Result]:
        """Compute the chunks and sample. With several stages, that many threads call this at once."""


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.stats = scheduler.stats()  # replaced whole, so any thread may read it
        self.publish: Callable[[list[tuple[Sequence, Event]]], None] = lambda events: None  # called once a step
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._in_flight: deque[tuple[list[Chunk], Callable[[], list[Result]]]] = deque()
        self._stages = ThreadPoolExecutor(scheduler.stages, "stage") if scheduler.stages > 1 else None
        self._step_began: float | None = None

    def submit(self, sequence: Sequence) -> None:
        self._inbox.put(partial(self.scheduler.add, sequence))

    def cancel(self, sequence: Sequence) -> None:
        self._inbox.put(partial(self.scheduler.remove, sequence))

    @property
    def step_seconds(self) -> float:
        """How long the current step has taken so far."""
        began = self._step_began
        return 0 if began is None else time.monotonic() - began

    def run(self) -> NoReturn:
        while True:
            if not self.step():
                self._inbox.get()()

    def step(self) -> bool:
        """Put a batch in flight on every stage, and finish the oldest. Returns False if there is no work."""
        while not self._inbox.empty():
            self._inbox.get()()
        while len(self._in_flight) < self.scheduler.stages and (batch := self.scheduler.schedule()):
            self._in_flight.append((batch, self._launch(batch)))
        self.stats = self.scheduler.stats()
        if not self._in_flight:
            return False
        batch, wait = self._in_flight.popleft()
        self._step_began = time.monotonic()
        events = self.scheduler.complete(batch, wait())
        self._step_began = None
        self.stats = self.scheduler.stats()
        if events:
            self.publish(events)
        return True

    def _launch(self, batch: list[Chunk]) -> Callable[[], list[Result]]:
        if self._stages is None:
            return partial(self.runner.run, batch)  # on this thread, whose OpenMP pool is already warm
        future: Future[list[Result]] = self._stages.submit(self.runner.run, batch)
        return future.result
