"""Tells a process that loads slowly from one that is stuck.

It is watched from outside, since loading can hold Python's lock for minutes, and a frozen process reports nothing.
"""

import asyncio
import contextlib
from typing import NamedTuple

import psutil

LOOKS = 10  # in each timeout. They are counted, not timed, so that a pause of the whole machine is held against nobody
BUSY_TIMEOUTS = 30  # for one that computes or polls, but moves no data
IDLE_SHARE = 0.01  # of a core; the timers of an idle process use less
MIB = 2**20


class Signs(NamedTuple):
    """Readings of a process and its descendants, such as compilers and ranks. Only their changes mean anything."""

    data: list[int]  # memory, and bytes read and written
    activity: list[int]  # CPU time, and how often each main thread has woken


async def until_stalled(pid: int, patience: float) -> str:
    """Return when the process has stopped making progress, with words for how."""
    last, idle, fruitless = Signs([], []), 0, 0
    while idle < LOOKS and fruitless < LOOKS * BUSY_TIMEOUTS:
        signs = await asyncio.to_thread(_read, pid, IDLE_SHARE * patience)
        idle = idle + 1 if signs == last else 0
        fruitless = fruitless + 1 if signs.data == last.data else 0
        last = signs
        await asyncio.sleep(patience / LOOKS)
    if idle >= LOOKS:
        return f"did nothing for {patience:g} seconds"
    return f"read, wrote and allocated nothing for {BUSY_TIMEOUTS * patience:g} seconds"


def _read(pid: int, cpu_unit: float) -> Signs:
    signs, family = Signs([], []), []
    with contextlib.suppress(psutil.Error):
        family = [root := psutil.Process(pid), *root.children(recursive=True)]
    for process in family:
        with contextlib.suppress(psutil.Error, OSError, RuntimeError, ValueError):  # gVisor's counters don't parse
            signs.data.append(process.memory_info().rss // MIB)
            signs.activity.append(int(sum(process.cpu_times()[:2]) / cpu_unit))
            signs.activity.append(process.num_ctx_switches().voluntary)
            if hasattr(process, "io_counters"):  # not on macOS
                signs.data.extend(count // MIB for count in process.io_counters()[2:])
    return signs
