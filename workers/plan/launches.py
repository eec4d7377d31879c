"""Writes out each worker's part of a plan: its own names for its devices, its environment and its cores."""

import os
from typing import Any

from workers.devices import host, inventory, visibility
from workers.plan.draft import Worker
from workers.protocol.launch import Launch


def make_launches(workers: list[Worker], alone: bool) -> list[Launch]:
    launches = [_launch(worker, alone) for worker in workers]
    _share_cores(launches)
    return launches


def _launch(worker: Worker, alone: bool) -> Launch:
    settings, files, group = worker.model.settings, worker.model.files, worker.devices
    local = {name: name for name in ("cpu", "disk", *group)}
    if not alone:
        local |= visibility.local_names(group)
    changes: dict[str, Any] = {"devices": "+".join(local[name] for name in group), "revision": files.model.revision}
    if isinstance(settings.device_map, dict):
        changes["device_map"] = {module: local[name] for module, name in settings.device_map.items()}
    if isinstance(settings.max_memory, dict):
        changes["max_memory"] = {local[name]: limit for name, limit in settings.max_memory.items() if name in local}
    backend = "cpu" if "cpu" in group else inventory.backend()
    return Launch(
        settings=settings.model_copy(update=changes),
        folder=files.model.folder,
        tokenizer_folder=files.tokenizer.folder if files.tokenizer else None,
        adapter_folder=files.adapter.folder if files.adapter else None,
        adapter_revision=files.adapter.revision if files.adapter else None,
        label="+".join(group),
        environment={} if alone else visibility.environment(group, backend, os.environ),
        memory={local[name]: part for name, part in worker.memory.items()},
        warnings=worker.model.warnings,
    )


def _share_cores(launches: list[Launch]) -> None:
    """CPU workers split the cores, since two thread pools that spin on one core are slower than either."""
    cores, usable = host.cores(), host.usable_cores()
    on_cpu = [launch for launch in launches if "cpu" in launch.label]
    if len(on_cpu) > 1:
        for index, launch in enumerate(on_cpu):
            start, stop = (len(cores) * edge // len(on_cpu) for edge in (index, index + 1))
            launch.cores = cores[start : max(stop, start + 1)]
    if "OMP_NUM_THREADS" in os.environ:
        return
    for launch in launches:
        stages = max(1, launch.label.count("cpu"))  # each has a thread pool of its own
        if stages > 1 or usable < len(cores):
            pools = stages * max(1, len(on_cpu))
            launch.environment["OMP_NUM_THREADS"] = str(max(1, usable // pools))
