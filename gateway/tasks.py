"""Running coroutines side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def race(*jobs: Coroutine[Any, Any, Any]) -> None:
    """Run jobs until one ends, then cancel the rest and wait for them. The first one's error is raised as it is."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if task in done:
            task.result()
