"""What a reload is doing, for the log and for whoever asked for it."""

import logging
from collections.abc import Callable
from contextvars import ContextVar

log = logging.getLogger("baton")

listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=lambda line: None)


def say(line: str) -> None:
    log.info("%s", line)
    listener.get()(line)
