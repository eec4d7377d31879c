"""The step loop. One thread owns the scheduler; other threads talk to it through a queue."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol

from workers.engine.limits import is_out_of_memory
from workers.engine.scheduler import Events, Scheduler
from workers.engine.sequence import Chunk, Result, Sequence
from workers.engine.stepping import StepLoop

log = logging.getLogger("baton")


class Runner(Protocol):
    def run(self, batch: list[Chunk]) -> list[Result]:
        """Compute the chunks and sample. With several stages, that many threads call this at once."""


Wait = Callable[[], list[Result]]
Launcher = Callable[[list[Chunk]], Wait]  # queues a step, and returns the way to wait for it


class Engine(StepLoop):
    def __init__(self, scheduler: Scheduler, runner: Runner, launch: Launcher | None = None) -> None:
        """With `launch`, each step is prepared and queued while the device still works on the one before."""
        super().__init__()
        self.launch = launch
        self.scheduler = scheduler
        self.runner = runner
        self.stats = scheduler.stats()  # replaced whole, so any thread may read it
        self.publish: Callable[[Events], None] = lambda events: None  # called once a step
        self._in_flight: deque[tuple[list[Chunk], Wait]] = deque()
        self._stages = ThreadPoolExecutor(scheduler.stages, "stage") if scheduler.stages > 1 else None

    def submit(self, sequence: Sequence) -> None:
        self._inbox.put(partial(self.scheduler.add, sequence))

    def cancel(self, sequence: Sequence) -> None:
        self._inbox.put(partial(self.scheduler.remove, sequence))

    def _step(self) -> bool:
        try:
            events = self._advance()
        except Exception as error:
            _raise_unless_out_of_memory(error)
            events = self._back_off()
        self.stats = self.scheduler.stats()
        if events:
            self.publish(events)
        return events is not None

    def _advance(self) -> Events | None:
        """Put a batch in flight on every stage, and finish the oldest."""
        scheduler, in_flight = self.scheduler, self._in_flight
        while len(in_flight) < scheduler.stages and (batch := scheduler.schedule()):
            in_flight.append((batch, self._start(batch)))
        if self.launch and len(in_flight) == 1 and (batch := scheduler.schedule_after(in_flight[0][0])):
            in_flight.append((batch, self._start(batch)))
        if not in_flight:
            return None
        self.stats = scheduler.stats()
        batch, wait = in_flight.popleft()
        return scheduler.complete(batch, wait())

    def _start(self, batch: list[Chunk]) -> Wait:
        if self.launch:
            return self.launch(batch)
        if self._stages:
            return self._stages.submit(self.runner.run, batch).result
        return partial(self.runner.run, batch)  # on this thread, whose OpenMP pool is already warm

    def _back_off(self) -> Events:
        """The other steps in flight are thrown away too, once they have stopped writing to their pages."""
        while self._in_flight:
            _, wait = self._in_flight.popleft()
            try:
                wait()
            except Exception as error:
                _raise_unless_out_of_memory(error)
        events = self.scheduler.out_of_memory()
        limits = self.scheduler.limits
        log.warning("A step ran out of memory. Steps now hold %d sequences and %d tokens.", limits.seats, limits.tokens)
        return events


def _raise_unless_out_of_memory(error: Exception) -> None:
    if not is_out_of_memory(error):
        raise error
    # A stage's future and its error refer to each other, which would keep the step's tensors until a collection.
    error.__traceback__ = None
