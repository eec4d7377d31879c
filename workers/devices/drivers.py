"""Finds GPUs without asking torch, to spot those that it can't use and say why."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workers.devices import host

VENDORS = {"0x10de": "cuda", "0x1002": "rocm", "0x8086": "xpu"}
MAKERS = {"cuda": "NVIDIA", "rocm": "AMD", "xpu": "Intel", "mps": "Apple"}
DEVICE_FILES = {"rocm": "dev/kfd", "xpu": "dev/dri"}
CONTAINER_FLAGS = {"cuda": "--gpus all", "rocm": "--device /dev/kfd --device /dev/dri", "xpu": "--device /dev/dri"}
HIDERS = {
    "cuda": ["CUDA_VISIBLE_DEVICES"],
    "rocm": ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
    "xpu": ["ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"],
}
INTEGRATED_INTEL = "00:02.0"  # its PCI address on every Intel processor


@dataclass(frozen=True)
class Card:
    backend: str  # the build of torch that it needs
    driver: str | None  # its version, if it can be reached from here
    integrated: bool = False


def find_cards(root: Path = host.ROOT) -> list[Card]:
    """One for each maker that has a GPU in this machine."""
    cards = {}
    for slot in sorted((root / "sys/bus/pci/devices").glob("*")):
        with suppress(OSError):
            backend = VENDORS.get((slot / "vendor").read_text().strip())
            # Displays, and accelerators such as AMD's Instinct. Intel's accelerators are NPUs, which torch never uses.
            classes = ("0x03",) if backend == "xpu" else ("0x03", "0x12")
            if backend and (slot / "class").read_text().startswith(classes):
                reachable = backend in DEVICE_FILES and (root / DEVICE_FILES[backend]).exists()
                driver = f"Linux {platform.release()}" if reachable else None
                cards[backend] = Card(backend, driver, backend == "xpu" and slot.name.endswith(INTEGRATED_INTEL))
    if version := _nvidia_driver():  # this also works on Windows and WSL, which list no PCI devices
        cards["cuda"] = Card("cuda", version)
    if sys.platform == "darwin" and platform.machine() == "arm64":
        cards["mps"] = Card("mps", f"macOS {platform.mac_ver()[0]}")
    return list(cards.values())


def unusable(cards: list[Card], backend: str, sees_gpus: bool, variables: Mapping[str, str] = os.environ) -> list[str]:
    """A cause and a fix for each card that a torch built for `backend` leaves idle."""
    return [
        f"This machine has an {MAKERS[card.backend]} GPU that torch can't use. {_fix(card, backend, variables)}"
        for card in cards
        if not (sees_gpus and (card.backend == backend or card.integrated))
    ]


def _fix(card: Card, backend: str, variables: Mapping[str, str]) -> str:
    fixes = []
    if card.backend != backend:
        fixes.append(
            f"This torch is a {backend.upper()} build: install the {card.backend.upper()} one, "
            "as https://pytorch.org/get-started/locally/ shows."
        )
    if card.driver is None:
        fixes.append(f"Its driver can't be reached: install it, or give the container {CONTAINER_FLAGS[card.backend]}.")
    for name in HIDERS.get(card.backend, []):
        if name in variables:
            fixes.append(f"{name} is {variables[name]!r}, which may hide it: correct or unset that.")
    too_old = f"Its driver ({card.driver}) may be too old for this torch, or this user may lack access to the device."
    return " ".join(fixes) or f"{too_old} Update the driver, or install a torch built for it."


def _nvidia_driver() -> str | None:
    if program := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            command = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
            answer = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
            return answer.stdout.strip().partition("\n")[0] or None
    return None
