"""Running coroutines side by side."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


async def race(*jobs: Coroutine[Any, Any, Any]) -> None:
    """Run jobs until one ends, then cancel the rest and wait for them. The first one's error is raised as it is."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    for task in tasks:
        if task in done:
            task.result()


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def until(check: Callable[[], object], interval: float = 0.05) -> None:
    """For what is rare and depends on many things, where an event would have to be set from all of them."""
    while not check():  # noqa: ASYNC110
        await asyncio.sleep(interval)
