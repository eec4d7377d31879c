"""The memory and cores that this process may use, which in a container are fewer than the machine has."""

import math
import os
import sys
from pathlib import Path

import psutil

ROOT = Path("/")
# The limit, the usage, and the part of the usage that is only cached files: cgroup v2, then v1.
MEMORY_FILES = [
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory.high", "memory.current", ("inactive_file", "active_file")),  # past this, the kernel throttles us
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
]


def memory(root: Path = ROOT) -> tuple[int, int]:
    """Free and total bytes of RAM."""
    machine = psutil.virtual_memory()
    free, total = machine.available, machine.total
    for folder in _cgroups("memory", root):
        for limit_file, usage_file, cached in MEMORY_FILES:
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                held = int(usage) - sum(int(stats.get(name, 0)) for name in cached)
                free, total = min(free, int(limit) - max(0, held)), min(total, int(limit))
    return max(0, free), total


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many cores this process can keep busy."""
    count = len(cores())
    return min(count, cpu_quota() or count)


def cpu_quota(root: Path = ROOT) -> int | None:
    """How many cores' worth of time the cgroups allow, if they limit it."""
    quotas = []
    for folder in _cgroups("cpu", root):
        stated = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(number.isdigit() for number in stated):
            quotas.append(math.ceil(int(stated[0]) / int(stated[1])))
    return min(quotas, default=None)


def _cgroups(controller: str, root: Path) -> list[Path]:
    """Our own cgroup's folder and those above it. Any of them may set a limit, and in a container few exist."""
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            folders += [mount / each for each in (own, *own.parents)]
    return folders


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
