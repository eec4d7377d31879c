"""The step loop. One thread owns the scheduler; other threads talk to it through a queue."""

import gc
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NoReturn, TypeVar

from workers.common.errors import StartupError
from workers.engine.disk import DiskCache
from workers.engine.disk.folder import Folder
from workers.engine.disk.items import Tensors
from workers.engine.scheduler import Events, Scheduler
from workers.engine.sequence import Chunk, Sequence
from workers.engine.step import Runner, Wait, is_out_of_memory
from workers.protocol.messages import Event, GenerateRequest, Sampling, Stats

log = logging.getLogger("baton")

T = TypeVar("T")

# A step makes and frees thousands of small objects. At Python's usual 700, each would set off several collections.
GC_THRESHOLD = 20_000
WARM_UP_PROMPT, WARM_UP_ANSWER = 24, 6  # tokens
DISK_SECONDS = 0.1  # between looks at a disk that is silent


class StepLoop(ABC):
    """What every engine's thread does: take the work that other threads have queued, and step until none is left."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._step_began: float | None = None

    @property
    def step_seconds(self) -> float:
        """How long the current step has taken so far."""
        began = self._step_began
        return 0 if began is None else time.monotonic() - began

    def run(self) -> NoReturn:
        gc.set_threshold(GC_THRESHOLD)
        while True:
            if not self.step():
                self._inbox.get()()

    def step(self) -> bool:
        """Returns False if there is no work."""
        while not self._inbox.empty():
            self._inbox.get()()
        self._step_began = time.monotonic()
        worked = self._step()
        self._step_began = None
        return worked

    @abstractmethod
    def _step(self) -> bool: ...


class Engine(StepLoop):
    """The step loop of a generative model."""

    def __init__(self, scheduler: Scheduler, runner: Runner, ahead: bool = False) -> None:
        """With `ahead`, each step is prepared and queued while the device still works on the one before."""
        super().__init__()
        self.ahead = ahead
        self.scheduler = scheduler
        self.runner = runner
        self.stats = scheduler.stats()  # replaced whole, so any thread may read it
        self.publish: Callable[[Events], None] = lambda events: None  # called once a step
        self._in_flight: deque[tuple[list[Chunk], Wait]] = deque()
        self._chores: deque[Callable[[], None]] = deque()
        self.disk: DiskCache | None = None

    def keep_on_disk(self, tensors: Tensors, folder: Folder) -> None:
        self.disk = DiskCache(self.scheduler.cache, tensors, folder, wake=lambda: self._inbox.put(lambda: None))
        self.scheduler.is_loading = self.disk.is_loading

    def flush(self) -> threading.Event:
        """Write cached prefixes at full speed from now on. The event is set when all so far are on disk."""
        flushed = threading.Event()
        if self.disk:
            self._inbox.put(partial(self.disk.flush, flushed))
        else:
            flushed.set()
        return flushed

    def submit(self, sequence: Sequence) -> None:
        self._inbox.put(partial(self.scheduler.add, sequence))

    def cancel(self, sequence: Sequence) -> None:
        self._inbox.put(partial(self.scheduler.remove, sequence))

    def between_steps(self, work: Callable[[], T]) -> Future[T]:
        """Have the engine's thread do something to the model, once no step is in flight."""
        outcome: Future[T] = Future()

        def chore() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work())
                except Exception as error:
                    outcome.set_exception(error)

        self._inbox.put(partial(self._chores.append, chore))
        return outcome

    def _step(self) -> bool:
        try:
            events = self._advance()
        except Exception as error:
            _raise_unless_out_of_memory(error)
            events = self._back_off()
        self.stats = self._stats()
        if events:
            self.publish(events)
        if self.disk:
            self.disk.take_turn(self.scheduler.running, None if events is None else self.step_seconds)
            if events is None:
                return self._wait_for_disk(self.disk)
        return events is not None

    def _wait_for_disk(self, disk: DiskCache) -> bool:
        """With no step to run. Returns whether there may be more to do."""
        self.stats = self._stats()
        if not disk.busy and self._inbox.empty():
            return False
        with suppress(Empty):
            self._inbox.get(timeout=DISK_SECONDS)()
        return True

    def _stats(self) -> Stats:
        stats = self.scheduler.stats()
        return stats.model_copy(update=self.disk.stats()) if self.disk else stats

    def _advance(self) -> Events | None:
        """Put a batch in flight on every stage, and finish the oldest."""
        scheduler, in_flight = self.scheduler, self._in_flight
        while self._chores and not in_flight:
            self._chores.popleft()()
        while not self._chores and len(in_flight) < scheduler.stages and (batch := scheduler.schedule()):
            in_flight.append((batch, self._start(batch)))
        ahead = self.ahead and not self._chores
        if ahead and len(in_flight) == 1 and (batch := scheduler.schedule_after(in_flight[0][0])):
            in_flight.append((batch, self._start(batch)))
        if not in_flight:
            self._start([])  # so that the runner lets go of the last sequences
            return None
        batch, wait = in_flight.popleft()
        return scheduler.complete(batch, wait())

    def _start(self, batch: list[Chunk]) -> Wait:
        self.stats = self._stats()
        constraints = {chunk.sequence.slot: chunk.sequence.constraint for chunk in batch if chunk.sequence.constraint}
        step = self.scheduler.to_step(batch)  # which allocates too
        if self.disk:
            self.disk.saver.rescue()
        return self.runner.start(step, constraints)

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
        log.warning(
            "A step ran out of memory. Steps now hold %d sequences and %d tokens.", limits.sequences, limits.tokens
        )
        return events


def _raise_unless_out_of_memory(error: Exception) -> None:
    if not is_out_of_memory(error):
        raise error
    # A stage's future and its error refer to each other, which would keep the step's tensors until a collection.
    error.__traceback__ = None


def warm_up(engine: Engine, vocab_size: int, max_context: int) -> float | None:
    """Run a made-up request, so that no real one pays for first-time costs. Returns one stream's tokens a second.

    It has its own scheduler, so no counter or cached page shows it.
    """
    real = engine.scheduler
    trial = Engine(Scheduler(real.cache.blank(), real.max_batch, real.step_tokens), engine.runner, engine.ahead)
    answer = min(WARM_UP_ANSWER, max_context // 2)
    prompt = [(100 + 7 * index) % vocab_size for index in range(min(WARM_UP_PROMPT, max_context - answer))]
    times: list[float] = []

    def note(events: list[tuple[Sequence, Event]]) -> None:
        if error := events[0][1].get("error"):
            raise StartupError(f"The warm-up, a request of {len(prompt)} tokens, failed. {error}")
        times.append(time.perf_counter())

    trial.publish = note
    trial.submit(Sequence(GenerateRequest(prompt=prompt, max_tokens=answer, sampling=Sampling(top_p=0.9))))
    while trial.step():
        pass
    return (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else None  # the first decode step is cold
