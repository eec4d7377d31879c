"""The devices that this process's torch can see."""

import importlib.metadata
import platform
import sys
from dataclasses import dataclass
from typing import Any

from workers.devices import host

AMD_WITHOUT_BFLOAT16 = ("gfx900", "gfx902", "gfx906", "gfx90c", "gfx10")  # Vega, RDNA 1 and RDNA 2


@dataclass(frozen=True)
class Device:
    name: str  # cpu, mps, cuda:N or xpu:N
    free: int
    total: int
    bfloat16: bool = True  # whether it has instructions for that, rather than emulating it
    product: str = ""
    problem: str | None = None  # why torch can't compute on it, though it sees it

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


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
    """Asking its version saves the seconds that importing torch takes. On a Mac every build has mps."""
    return sys.platform != "darwin" and importlib.metadata.version("torch").endswith("+cpu")


def _has_bfloat16(properties: Any) -> bool:
    """On ROCm `major` is the number after gfx, so it is at least 8 on every card."""
    return bool(properties.major >= 8) and not getattr(properties, "gcnArchName", "").startswith(AMD_WITHOUT_BFLOAT16)
