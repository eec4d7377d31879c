"""A worker's last seconds, from SIGTERM to its exit. `workers.protocol.draining` has the gateway's part."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

log = logging.getLogger("baton")

NOTICE_SECONDS = 1.0  # two health checks, in which a gateway can ask it to stay
STAY_SECONDS = 3.0
LAST_WORDS_SECONDS = 0.5  # for replies to leave the process


class Drain:
    def __init__(self, hand_over: Callable[[], None], is_loaded: Callable[[], bool]) -> None:
        self.begun = False
        self._hand_over = hand_over
        self._is_loaded = is_loaded
        self._hurry = False
        self._calls = 0
        self._open_until = self._alive_until = 0.0

    @property
    def takes_work(self) -> bool:
        return not self.begun or time.monotonic() < self._open_until

    @contextmanager
    def call(self) -> Iterator[None]:
        """The process lives until the block ends, if the grace time allows."""
        self._calls += 1
        try:
            yield
        finally:
            self._linger(NOTICE_SECONDS)
            self._calls -= 1

    def stay(self) -> None:
        self._open_until = time.monotonic() + STAY_SECONDS
        self._linger(STAY_SECONDS)

    def on_signals(self, grace: float, *signals: signal.Signals) -> None:
        """The first signal begins to drain. A second, or the end of `grace`, hands over what is left and exits."""

        def handle(*_: object) -> None:
            self._hurry = self.begun
            if not self.begun:
                self.begun = True
                threading.Thread(target=self._leave, args=[grace], name="drain", daemon=True).start()

        for number in signals or [signal.SIGTERM]:
            signal.signal(number, handle)

    def _linger(self, seconds: float) -> None:
        self._alive_until = max(self._alive_until, time.monotonic() + seconds)

    def _leave(self, grace: float) -> NoReturn:
        if self._is_loaded():
            log.info("The worker with process id %d is draining", os.getpid())
            deadline = time.monotonic() + grace
            self._linger(NOTICE_SECONDS)
            while (self._calls or time.monotonic() < self._alive_until) and time.monotonic() < deadline:
                if self._hurry:
                    break
                time.sleep(0.05)
            self._open_until = 0
            if self._calls:
                self._hand_over()
                time.sleep(LAST_WORDS_SECONDS)
        os._exit(0)  # the main thread may be in the middle of a step, and holds nothing that needs saving
