"""Turns one model's settings into its workers. The supervisor runs this in a short-lived process."""

import os
import sys
from pathlib import Path

from workers import hub
from workers.protocol.errors import StartupError
from workers.protocol.settings import Launch, ModelSettings


def plan(models: list[ModelSettings], alone: bool = False) -> list[Launch]:
    """Devices are checked before anything is downloaded. Each revision is resolved here once, for all restarts.

    With `alone`, this very process will be the worker, so devices keep the numbers that it already knows.
    """
    groups = [_groups(settings) for settings in models]
    launches = []
    for settings, devices in zip(models, groups, strict=True):
        source = hub.fetch(settings.model, settings.revision)
        resolved = settings.model_copy(update={"revision": source.revision})
        own = [_launch(resolved, source.folder, group, alone) for group in devices]
        for launch in own if settings.tokenizer else []:
            launch.tokenizer_folder = hub.fetch(settings.tokenizer or "", weights=False).folder
        launches += own
    _share_cpu([launch for launch in launches if "cpu" in launch.label])
    return launches


def _groups(settings: ModelSettings) -> list[list[str]]:
    if all(group == ["cpu"] for group in settings.device_groups):
        return settings.device_groups
    import torch

    known = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if settings.devices == "auto":
        return [[device] for device in known or ["cpu"]]
    for group in settings.device_groups:
        if len(group) > 1 or group[0] not in [*known, "cpu"]:
            raise StartupError(f"There is no device {'+'.join(group)}. Choose from: {', '.join([*known, 'cpu'])}.")
    return settings.device_groups


def _launch(settings: ModelSettings, folder: Path, group: list[str], alone: bool) -> Launch:
    (device,) = group
    if device == "cpu" or alone:
        return Launch(settings=settings.model_copy(update={"devices": device}), folder=folder, label=device)
    index = int(device.partition(":")[2])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    environment = {"CUDA_VISIBLE_DEVICES": visible.split(",")[index].strip() if visible else str(index)}
    return Launch(
        settings=settings.model_copy(update={"devices": "cuda:0"}), folder=folder, label=device, environment=environment
    )


def _share_cpu(launches: list[Launch]) -> None:
    """CPU workers split the cores, since two thread pools that spin on one core are slower than either."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))
    for index, launch in enumerate(launches if len(launches) > 1 else []):
        start, stop = (len(cores) * edge // len(launches) for edge in (index, index + 1))
        launch.cores = cores[start : max(stop, start + 1)]
        launch.memory_share = 1 / len(launches)
