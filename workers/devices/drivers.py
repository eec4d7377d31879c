"""Finds GPUs without asking torch, to spot those that it can't use and say why.

scripts/install runs this as a program before it downloads torch, so it may import nothing but NVML.
"""

import importlib
import importlib.metadata
import os
import platform
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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

INSTALL_PAGE = "https://pytorch.org/get-started/locally/"
OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
# The builds of the torch in constraints.txt, and the architectures that each has kernels for. The usual one is first.
CUDA_BUILDS = {
    "cu130": {"x86_64": (75, 80, 86, 90, 100, 120), "aarch64": (80, 90, 100, 110, 120)},
    "cu132": {"x86_64": (75, 80, 86, 90, 100, 120), "aarch64": (80, 90, 100, 110, 120)},
    "cu126": {"x86_64": (50, 60, 70, 75, 80, 86, 90), "aarch64": (80, 90)},
}
USUAL_BUILD = next(iter(CUDA_BUILDS))  # what pip takes on Linux
JETSONS = (53, 62, 72, 87)  # these don't run their family's kernels
NOTICE_SECONDS = 10


@dataclass(frozen=True)
class Gpu:
    """One NVIDIA GPU, as NVML reports it."""

    product: str
    architecture: int  # 70 for sm_70

    def __str__(self) -> str:
        return f"{self.product} (sm_{self.architecture})"


@dataclass(frozen=True)
class Card:
    """One maker's GPUs in this machine, and their driver."""

    backend: str  # the build of torch that it needs
    driver: str | None  # its version, if it can be reached from here
    integrated: bool = False
    gpus: tuple[Gpu, ...] = ()  # known only for NVIDIA's
    fault: str | None = None  # from a driver that is installed and doesn't work


def find_cards(root: Path = Path("/")) -> list[Card]:
    """A `Card` for each maker that has a GPU in this machine."""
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
    nvidia = _ask_nvml()  # this also works on Windows and WSL, which list no PCI devices
    if nvidia and (nvidia.driver or "cuda" in cards):
        cards["cuda"] = nvidia
    if sys.platform == "darwin" and platform.machine() == "arm64":
        cards["mps"] = Card("mps", f"macOS {platform.mac_ver()[0]}")
    return list(cards.values())


def unusable(
    cards: list[Card],
    backend: str,
    sees_gpus: bool,
    variables: Mapping[str, str] = os.environ,
    build: str | None = None,
) -> list[str]:
    """A cause and a fix for each card that a torch built for `backend` leaves idle. `build` is a name like cu130."""
    return [
        f"This machine has an {MAKERS[card.backend]} GPU that torch can't use. {_fix(card, backend, variables, build)}"
        for card in cards
        if not (sees_gpus and (card.backend == backend or card.integrated))
    ]


def mismatches(card: Card, build: str) -> list[str]:
    """What keeps a CUDA build from an NVIDIA card's GPUs: the driver, or their architectures."""
    found = []
    if card.gpus and _is_too_old(card, build):
        found.append(f"The {build} build of torch needs driver {_oldest_driver(build)} or later, not {card.driver}.")
    if lacking := dict.fromkeys(str(gpu) for gpu in card.gpus if not _has_kernels(build, gpu)):
        found.append(f"The {build} build of torch has no kernels for {' or '.join(lacking)}.")
    return found


def advice(card: Card) -> str:
    """Which build to take for an NVIDIA card: the one that has kernels for most of its GPUs, and fits its driver."""

    def merit(build: str) -> tuple[int, bool]:
        return sum(_has_kernels(build, gpu) for gpu in card.gpus), not _is_too_old(card, build)

    best = max(CUDA_BUILDS, key=merit)
    has_kernels, fits_driver = merit(best)
    if not has_kernels:
        return f"No build of this torch has kernels for it. To serve on the CPU, take {_how('cpu')}"
    if fits_driver:
        return f"Take {_how(best)}"
    return f"Update the driver to {_oldest_driver(best)} or later, and take {_how(best)}"


def _how(build: str) -> str:
    return f"the {build} build: run scripts/install with TORCH_INDEX set to its --index-url (see {INSTALL_PAGE})."


def _oldest_driver(build: str) -> int:
    """The first driver version that runs a build, or 0 for a build that we don't know."""
    cuda = re.fullmatch(r"cu(\d+)\d", build)
    return OLDEST_DRIVERS.get(int(cuda[1]), 0) if cuda else 0


def _is_too_old(card: Card, build: str) -> bool:
    return card.driver is not None and int(card.driver.partition(".")[0]) < _oldest_driver(build)


def _has_kernels(build: str, gpu: Gpu) -> bool:
    """Whether a build runs on a GPU. A kernel suits later GPUs of its major version; an unknown build is trusted."""
    if build not in CUDA_BUILDS:
        return True
    compiled = CUDA_BUILDS[build]["aarch64" if platform.machine() == "aarch64" else "x86_64"]
    own = gpu.architecture
    return own not in JETSONS and any(each // 10 == own // 10 and each <= own for each in compiled)


def _fix(card: Card, backend: str, variables: Mapping[str, str], build: str | None) -> str:
    fixes = []
    if card.backend != backend:
        fixes.append(f"This torch is a {backend.upper()} build: install the {card.backend.upper()} one.")
        fixes.append(advice(card) if card.gpus else f"Set TORCH_INDEX for scripts/install (see {INSTALL_PAGE}).")
    elif build and (found := mismatches(card, build)):
        fixes += [*found, advice(card)]
    if card.fault:
        fixes.append(f"Its driver doesn't work ({card.fault}): reboot if it was just updated, or install it again.")
    elif card.driver is None:
        fixes.append(f"Its driver can't be reached: install it, or give the container {CONTAINER_FLAGS[card.backend]}.")
    for name in HIDERS.get(card.backend, []):
        if name in variables:
            fixes.append(f"{name} is {variables[name]!r}, which may hide it: correct or unset that.")
    too_old = f"Its driver ({card.driver}) may be too old for this torch, or this user may lack access to the device."
    return " ".join(fixes) or f"{too_old} Update the driver, or install a torch built for it."


def _ask_nvml() -> Card | None:
    """NVIDIA's GPUs, or None without its driver. NVML makes no CUDA context, and ignores CUDA_VISIBLE_DEVICES."""
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:  # as on a Mac
        return None
    try:
        nvml.nvmlInit()
        try:
            gpus = []
            for index in range(nvml.nvmlDeviceGetCount()):
                with suppress(nvml.NVMLError):  # one that is lost, or is another user's, must not hide the rest
                    handle = nvml.nvmlDeviceGetHandleByIndex(index)
                    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
                    gpus.append(Gpu(nvml.nvmlDeviceGetName(handle), 10 * major + minor))
            return Card("cuda", nvml.nvmlSystemGetDriverVersion(), gpus=tuple(gpus))
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        return (
            None
            if error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND
            else Card("cuda", None, fault=str(error).rstrip("."))
        )


def check_install(cards: list[Card], build: str, chosen: bool) -> tuple[list[str], bool]:
    """What to say before this build is installed, and whether to go on. One that the user has `chosen` always does."""
    backend = next((name for name in ("cpu", "rocm", "xpu") if build.startswith(name)), "cuda")
    cards = [card for card in cards if not card.integrated]
    if not cards and not chosen:
        waste = "No GPU was found, and pip's usual torch brings several GB of CUDA, which a CPU doesn't need."
        return [f"{waste} To spare that download, stop now and take {_how('cpu')}"], True
    notices, go_on = [], True
    for card in cards:
        if card.backend != backend or card.driver is None:
            notices += unusable([card], backend, sees_gpus=False, variables={})
        elif found := mismatches(card, build):
            notices.append(" ".join([*found, advice(card)]))
            go_on = chosen or (not _is_too_old(card, build) and any(_has_kernels(build, gpu) for gpu in card.gpus))
    return notices, go_on


def main(index: str, chosen: str) -> None:
    """Judges the build that scripts/install is about to take from `index`, or to keep."""
    build = index.rstrip("/").rpartition("/")[2] if index else USUAL_BUILD
    if not chosen:
        with suppress(importlib.metadata.PackageNotFoundError):
            version, _, local = importlib.metadata.version("torch").partition("+")
            if f"torch=={version}" in Path("constraints.txt").read_text().split():  # so pip keeps it
                build, chosen = local or USUAL_BUILD, "installed"
    if not re.fullmatch(r"cpu|xpu|cu\d+|rocm[\d.]+", build):
        print("This build of torch is not known by its name. Check it afterwards with `baton doctor`.", file=sys.stderr)
        return
    notices, go_on = check_install(find_cards(), build, bool(chosen))
    for notice in notices:
        print(f"\n{notice}\n", file=sys.stderr)
    if not go_on:
        sys.exit("torch was not downloaded, since it would serve on the CPU. To take it anyway, set TORCH_INDEX=''.")
    if notices and not chosen and sys.stderr.isatty():
        print(f"Going on in {NOTICE_SECONDS} seconds; Ctrl-C stops.", file=sys.stderr)
        time.sleep(NOTICE_SECONDS)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
