"""A timeout for a peer's silence, which leaves out the gateway's own delays.

When the event loop is held up, a plain timeout is over before the reply that has long been waiting is read. This one
counts ticks of the loop instead, and a tick that comes late still counts as one.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

TICKS = 20  # far more than the turns of the loop that a call needs
LONGEST_TICK = 0.5  # seconds


@dataclass
class Silence:
    """How long a peer has kept an attentive gateway waiting."""

    seconds: float = 0


@asynccontextmanager
async def silence_limit(seconds: float) -> AsyncIterator[Silence]:
    """Like `asyncio.timeout`."""
    loop, silence, step = asyncio.get_running_loop(), Silence(), min(seconds / TICKS, LONGEST_TICK)
    timer: asyncio.TimerHandle

    def tick() -> None:
        nonlocal timer
        silence.seconds += step
        if silence.seconds >= seconds:
            scope.reschedule(0)
        else:
            timer = loop.call_later(step, tick)

    async with asyncio.timeout(None) as scope:
        timer = loop.call_later(step, tick)
        try:
            yield silence
        finally:
            timer.cancel()
