"""What every source of workers offers, and how it tells of its progress."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import NoReturn, Protocol, TypeVar

log = logging.getLogger("baton")

T = TypeVar("T", contravariant=True)

# Whoever asked for the reload under way sets this, to hear its progress.
progress_listener: ContextVar[Callable[[str], None]] = ContextVar("progress_listener", default=lambda line: None)


class WorkerSource(Protocol[T]):
    """What puts workers in the fleet: the supervisor of local ones, or the discovery of others."""

    async def run(self) -> NoReturn:
        """Keep the workers going until cancelled."""

    def changing(self, wanted: T, swap_timeout: float, /) -> AbstractAsyncContextManager[None]:
        """Bring in the `wanted` workers on entering, and let the old ones go on leaving.

        The block runs when nothing else can fail any more. After a StartupError, its own too, nothing has changed.
        """


def report_progress(line: str) -> None:
    log.info("%s", line)
    progress_listener.get()(line)


async def poll_until(check: Callable[[], object]) -> None:
    """Wait for something rare that depends on many things, where an event would have to be set from all of them."""
    while not check():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
