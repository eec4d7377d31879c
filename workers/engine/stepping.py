"""What every engine's thread does: take the work that other threads have queued, and step until none is left."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn


class StepLoop(ABC):
    def __init__(self) -> None:
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._step_began: float | None = None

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
        """Returns False if there is no work."""
        while not self._inbox.empty():
            self._inbox.get()()
        self._step_began = time.monotonic()
        worked = self._step()
        self._step_began = None
        return worked

    @abstractmethod
    def _step(self) -> bool: ...
