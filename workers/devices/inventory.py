"""The devices that this process's torch can see, and their memory."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from workers.devices import drivers, host, visibility

AMD_WITHOUT_BFLOAT16 = ("gfx900", "gfx902", "gfx906", "gfx90c", "gfx10")  # Vega, RDNA 1 and RDNA 2


@dataclass(frozen=True)
class Device:
    """A CPU or a GPU, with its memory in bytes when it was measured."""

    name: str  # cpu, mps, cuda:N or xpu:N
    free: int
    total: int
    bfloat16: bool = True  # whether it has instructions for that, rather than emulating it
    product: str = ""
    problem: str | None = None  # why torch can't compute on it, though it sees it

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


class Machine:
    """The devices as a plan sees them, each measured once and only if need be.

    The bytes that our own workers hold count as free. `free` has the devices whose free bytes are known already.
    """

    def __init__(self, held: Mapping[str, int] | None = None, free: Mapping[str, int] | None = None) -> None:
        self.held = held or {}
        self._free = free or {}
        self.describe = cache(lambda name: self._vacated(describe(name)))

    def memory(self, name: str) -> Device:
        """As `describe`, but a CPU is measured without torch."""
        return self._vacated(Device(name, *host.memory())) if name == "cpu" else self.describe(name)

    @cached_property
    def gpus(self) -> list[str]:
        """The names of the GPUs that torch sees."""
        return gpu_names()

    @cached_property
    def cards(self) -> list[drivers.Card]:
        return drivers.find_cards()

    @cached_property
    def warnings(self) -> list[str]:
        """A cause and a fix for each GPU that torch doesn't see."""
        idle = drivers.unusable(self.cards, backend(), bool(self.gpus), build=cuda_build())
        return idle + visibility.unseen(self.gpus, backend(), os.environ)

    def _vacated(self, device: Device) -> Device:
        free = self._free.get(device.name, device.free + self.held.get(device.name, 0))
        return replace(device, free=min(device.total, free))


def gpu_names() -> list[str]:
    if _is_cpu_build():
        return []
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type not in ("cuda", "xpu", "mps"):
        return []
    if accelerator.type == "mps":
        return ["mps"]
    return [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]


def backend() -> str:
    """The kind of GPU that this torch was built for: cuda, rocm, xpu, mps, or cpu for none."""
    if _is_cpu_build():
        return "cpu"
    import torch

    accelerator = torch.accelerator.current_accelerator()
    return "rocm" if torch.version.hip else accelerator.type if accelerator else "cpu"


def cuda_build() -> str | None:
    """This torch's name among the CUDA builds, like cu130, if it is one."""
    if _is_cpu_build():
        return None
    import torch

    return f"cu{''.join(torch.version.cuda.split('.')[:2])}" if torch.version.cuda else None


def describe(name: str) -> Device:
    """Measures a device. On a GPU this makes a context, which holds memory until the process ends."""
    import torch

    if name == "cpu":
        has = torch.cpu.get_capabilities()
        native = any(has.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
        return Device(name, *host.memory(), native, has.get("cpu_name") or platform.machine())
    try:
        torch.ones(1, device=name).add(1).item()  # fails if this build has no kernels for the GPU
        if name == "mps":
            total = torch.mps.recommended_max_memory()
            return Device(name, min(total, host.memory()[0]), total, product="Apple GPU")
        device = torch.device(name)
        properties = torch.get_device_module(device).get_device_properties(device)
        native = _has_bfloat16(properties) if device.type == "cuda" else torch.xpu.is_bf16_supported(False)
        return Device(name, *torch.accelerator.get_memory_info(device), native, properties.name)
    except Exception as error:  # not all of torch's errors at CUDA's start are RuntimeErrors
        return Device(name, 0, 0, problem=str(error).strip().partition("\n")[0])


def _is_cpu_build() -> bool:
    """Whether torch is built for no GPU, told without the seconds of importing it. On a Mac every build has mps."""
    return sys.platform != "darwin" and importlib.metadata.version("torch").endswith("+cpu")


def _has_bfloat16(properties: Any) -> bool:
    """Whether a CUDA or ROCm GPU has bfloat16. On ROCm `major` is the number after gfx, which is always 8 or more."""
    return bool(properties.major >= 8) and not getattr(properties, "gcnArchName", "").startswith(AMD_WITHOUT_BFLOAT16)
