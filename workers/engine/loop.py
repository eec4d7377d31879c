"""The step loop. One thread owns the scheduler; other threads talk to it through a queue."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import NoReturn, Protocol

from workers.engine.limits import is_out_of_memory
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Chunk, Result, Sequence
from workers.protocol.messages import Event

log = logging.getLogger("baton")

Events = list[tuple[Sequence, Event]]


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
        self.publish: Callable[[Events], None] = lambda events: None  # called once a step
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._in_flight: deque[tuple[list[Chunk], Callable[[], list[Result]]]] = deque()
        self._latest: list[Chunk] = []  # the batch last started or waited for, which an error is about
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
        try:
            events = self._advance()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            events = self._back_off()
        self._step_began = None
        self.stats = self.scheduler.stats()
        if events:
            self.publish(events)
        return events is not None

    def _advance(self) -> Events | None:
        while len(self._in_flight) < self.scheduler.stages and (batch := self.scheduler.schedule()):
            self._start(batch)
        if (
            self.launch
            and len(self._in_flight) == 1
            and (batch := self.scheduler.schedule_after(self._in_flight[0][0]))
        ):
            self._start(batch)
        if not self._in_flight:
            return None
        self.stats = self.scheduler.stats()
        self._latest, wait = self._in_flight.popleft()
        return self.scheduler.complete(self._latest, wait())

    def _start(self, batch: list[Chunk]) -> None:
        self._latest = batch
        if self.launch:
            wait = self.launch(batch)
        elif self._stages is None:
            wait = partial(self.runner.run, batch)  # on this thread, whose OpenMP pool is already warm
        else:
            wait = self._stages.submit(self.runner.run, batch).result
        self._in_flight.append((batch, wait))

    def _back_off(self) -> Events:
        """The other steps in flight are thrown away too, once they have stopped writing to their pages."""
        while self._in_flight:
            try:
                self._in_flight.popleft()[1]()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        events = self.scheduler.out_of_memory(self._latest)
        limits = self.scheduler.limits
        log.warning("A step ran out of memory. Steps now hold %d sequences and %d tokens.", limits.seats, limits.tokens)
        return events
