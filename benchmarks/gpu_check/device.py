"""Describes one device and measures its ceilings, as JSON. It is a process of its own, since a driver can hang."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Device:
    name: str  # as torch knows it
    product: str
    driver: str
    torch: str
    count: int  # of GPUs
    free_bytes: int
    copy_bytes_per_second: float  # read and written
    bfloat16_flops: float


def measure(on_cpu: bool) -> Device:
    import psutil
    import torch

    if on_cpu:
        name, product, driver, count = "cpu", torch.cpu.get_capabilities().get("cpu_name", "CPU"), "none", 0
        free, elements, width = psutil.virtual_memory().available, 2**26, 512
    elif torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        name, driver, count = "cuda:0", _driver(), torch.cuda.device_count()
        product = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, compute capability {card.major}.{card.minor}"
        free, elements, width = torch.cuda.mem_get_info(0)[0], 2**29, 8192
    else:
        sys.exit(
            f"torch {torch.__version__} sees no CUDA GPU (driver: {_driver()}). "
            "`baton doctor` says why, and `scripts/gpu-check --rehearse` runs on the CPU instead."
        )

    def seconds(work: Callable[[], object]) -> float:
        """The best of three rounds, each long enough to hide the launches."""
        rounds = []
        for _ in range(3):
            torch.get_device_module(name).synchronize()
            began = time.perf_counter()
            for _ in range(10):
                work()
            torch.get_device_module(name).synchronize()
            rounds.append((time.perf_counter() - began) / 10)
        return min(rounds)

    source, target = torch.ones(2, elements, dtype=torch.bfloat16, device=name)
    left, right = torch.randn(2, width, width, dtype=torch.bfloat16, device=name)  # zeros would multiply faster
    copy = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    flops = 2 * width**3 / seconds(lambda: left @ right.T)
    return Device(name, product, driver, str(torch.__version__), count, free, copy, flops)


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "no answer from nvidia-smi"


if __name__ == "__main__":
    print(json.dumps(asdict(measure(on_cpu="--cpu" in sys.argv))))
