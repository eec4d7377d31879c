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


Launch = Callable[[list[Chunk]], Callable[[], list[Result]]]  # queues a step, and returns the way to wait for it


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, launch: Launch | None = None) -> None:
        """With `launch`, each step is prepared and queued while the device still works on the one before."""
        self.launch = launch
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
        self._step_began = time.monotonic()
        while len(self._in_flight) < self.scheduler.stages and (batch := self.scheduler.schedule()):
            self._in_flight.append((batch, self._launch(batch)))
        if (
            self.launch
            and len(self._in_flight) == 1
            and (batch := self.scheduler.schedule_after(self._in_flight[0][0]))
        ):
            self._in_flight.append((batch, self.launch(batch)))
        self.stats = self.scheduler.stats()
        if not self._in_flight:
            self._step_began = None
            return False
        batch, wait = self._in_flight.popleft()
        events = self.scheduler.complete(batch, wait())
        self._step_began = None
        self.stats = self.scheduler.stats()
        if events:
            self.publish(events)
        return True

    def _launch(self, batch: list[Chunk]) -> Callable[[], list[Result]]:
        if self.launch:
            return self.launch(batch)
        if self._stages is None:
            return partial(self.runner.run, batch)  # on this thread, whose OpenMP pool is already warm
        future: Future[list[Result]] = self._stages.submit(self.runner.run, batch)
        return future.result
