"""A worker's last seconds, from SIGTERM to its exit. `DrainRequest` describes the gateway's part."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

log = logging.getLogger("baton")

NOTICE_SECONDS = 1.0  # two health checks, in which a gateway can ask it to stay
STAY_SECONDS = 3.0
LAST_WORDS_SECONDS = 0.5  # for replies to leave the process
FLUSH_SECONDS = 10  # for --kv-dir; within the margin that Compose gives beyond the grace time


class Drain:
    """The graceful shutdown: after a signal it refuses new work, and ends the process when the last call has."""

    def __init__(
        self, hand_over: Callable[[], None], is_loaded: Callable[[], bool], flush: Callable[[], threading.Event | None]
    ) -> None:
        self.begun = False
        self._hand_over = hand_over
        self._is_loaded = is_loaded
        self._flush = flush
        self._hurry = False
        self._calls = 0
        self._open_until = self._alive_until = 0.0

    @property
    def takes_work(self) -> bool:
        return not self.begun or time.monotonic() < self._open_until

    @contextmanager
    def call(self) -> Iterator[None]:
        """Count a call as running. The process lives until the block ends, if the grace time allows."""
        self._calls += 1
        try:
            yield
        finally:
            self._linger(NOTICE_SECONDS)
            self._calls -= 1

    def stay(self) -> None:
        self._open_until = time.monotonic() + STAY_SECONDS
        self._linger(STAY_SECONDS)

    def exit_now(self) -> None:
        """Exit as at a second signal."""
        self.begun = self._hurry = True
        threading.Thread(target=self._leave, args=[0], name="drain", daemon=True).start()

    def on_signals(self, grace: float, *signals: signal.Signals) -> None:
        """Drain at the first signal. A second, or the end of `grace`, hands over what is left and exits."""

        def handle() -> None:
            self._hurry = self.begun
            if not self.begun:
                self.begun = True
                threading.Thread(target=self._leave, args=[grace], name="drain", daemon=True).start()

        _handle_apart(signals or (signal.SIGTERM,), handle)

    def _linger(self, seconds: float) -> None:
        self._alive_until = max(self._alive_until, time.monotonic() + seconds)

    def _leave(self, grace: float) -> NoReturn:
        if self._is_loaded():
            if not self._hurry:
                log.info("The worker with process id %d is draining", os.getpid())
            self._flush()  # now, since other workers may be about to go on with its answers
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
            if (flushed := self._flush()) and not flushed.wait(FLUSH_SECONDS):
                log.warning("Not all cached prefixes reached --kv-dir in %d seconds.", FLUSH_SECONDS)
        os._exit(0)  # the main thread may be in the middle of a step


def _handle_apart(signals: tuple[signal.Signals, ...], handle: Callable[[], None]) -> None:
    """Call `handle` on a thread of its own. Python's handlers wait for the main thread, and so for a native step."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno())  # each signal writes its number there at once
    usual = {number: signal.signal(number, lambda *_: None) for number in signals}

    def listen() -> NoReturn:
        with reader, writer:
            while True:
                if reader.recv(1)[0] in signals:
                    handle()

    def restore() -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in usual.items():
            signal.signal(number, handler)

    threading.Thread(target=listen, name="signals", daemon=True).start()
    if hasattr(os, "register_at_fork"):  # or a signal to a fork would drain the worker
        os.register_at_fork(after_in_child=restore)
