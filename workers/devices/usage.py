"""How full and how busy a worker's devices are."""

import importlib
import logging
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

from workers.devices import host
from workers.protocol.launch import Launch
from workers.protocol.messages import DeviceUse

log = logging.getLogger("baton")

T = TypeVar("T")

INTERVAL = 1.0
STALE_SECONDS = 10.0  # a driver that hangs must not leave its last figures standing


class DeviceMonitor:
    """The latest readings of a worker's devices, taken on a thread of their own, since a driver's call can block."""

    def __init__(self, launch: Launch, rank: int = 0) -> None:
        self._labels = launch.labels
        if launch.settings.split == "tensor":  # each rank reads its own device
            name = launch.settings.device_groups[0][rank]
            self._labels = {name: self._labels[name]}
        self._cpu_share = _CpuShare()
        self._latest: tuple[float, list[DeviceUse]] = (0, [])
        self._told: set[str] = set()
        self._reader = threading.Thread(target=self._keep_reading, name="usage", daemon=True)

    def __call__(self) -> list[DeviceUse]:
        """The readings, at once: the HTTP thread asks at every health check, and must never wait for a step."""
        if self._reader.ident is None:
            self._reader.start()
        taken, uses = self._latest
        if uses and time.monotonic() - taken < STALE_SECONDS:
            return uses
        return [DeviceUse(device=label) for label in self._labels.values()]

    def _keep_reading(self) -> None:
        while True:
            uses = [self._read(name, label) for name, label in self._labels.items()]
            self._latest = time.monotonic(), uses
            time.sleep(INTERVAL)

    def _read(self, name: str, label: str) -> DeviceUse:
        used, total = self._attempt(partial(_memory, name), f"memory of {label}") or (None, None)
        busy = self._cpu_share if name == "cpu" else partial(_gpu_share, name)
        utilization = self._attempt(busy, f"utilisation of {label}")
        return DeviceUse(device=label, used_bytes=used, total_bytes=total, utilization=utilization)

    def _attempt(self, read: Callable[[], T], what: str) -> T | None:
        try:
            return read()
        except Exception as error:  # each maker's library has errors of its own
            if what not in self._told:
                self._told.add(what)
                log.warning("The metrics lack the %s: %s", what, error)
            return None


class _CpuShare:
    """This process's part of the cores that it may use, since the last call."""

    def __init__(self) -> None:
        self._cores = host.usable_cores()
        self._last: tuple[float, float] | None = None

    def __call__(self) -> float | None:
        now, spent = time.monotonic(), time.process_time()
        last, self._last = self._last, (now, spent)
        return None if last is None else min(1.0, (spent - last[1]) / (now - last[0]) / self._cores)


def _memory(name: str) -> tuple[int, int]:
    """Used and total bytes. What other processes hold counts too, except on Apple's GPU."""
    if name == "cpu":
        free, total = host.memory()
        return total - free, total
    import torch

    if name == "mps":
        return torch.mps.driver_allocated_memory(), torch.mps.recommended_max_memory()
    free, total = torch.accelerator.get_memory_info(torch.device(name))
    return total - free, total


def _gpu_share(name: str) -> float | None:
    """The share of the time in which a kernel was running."""
    import torch

    if name == "mps":
        return None
    device = torch.device(name)
    if device.type == "cuda" and not torch.version.hip:
        # By UUID: torch's own call goes by index, and CUDA and NVML may number unlike GPUs differently.
        handle = _nvml().nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        return float(_nvml().nvmlDeviceGetUtilizationRates(handle).gpu) / 100
    return min(1.0, float(torch.get_device_module(device).utilization(device)) / 100)


@cache
def _nvml() -> Any:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        raise RuntimeError("it needs `pip install nvidia-ml-py`") from None
    nvml.nvmlInit()
    return nvml
