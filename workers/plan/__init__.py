"""The planner: from the models' settings to the workers that serve them.

`baton serve` and `baton worker` run it in a short-lived process, and `baton doctor` in its own. It imports torch only
if there may be a GPU, and transformers only if a model's exact size decides something.
"""

import os
from collections import defaultdict
from dataclasses import replace
from functools import partial

from workers.checkpoint import hub, spacy_files
from workers.common.device_groups import check_devices, local_names, local_settings
from workers.common.settings import ModelSettings
from workers.devices import host, inventory, visibility
from workers.devices.inventory import Machine
from workers.plan.groups import PlannedModel, PlannedWorker, assign_devices, require_gpu
from workers.plan.memory import footprint, share_memory
from workers.protocol.launch import Launch, Plan, PlanRequest


def plan_workers(request: PlanRequest, alone: bool = False, weights: bool = True) -> Plan:
    """The plan for a first start or a reload. Both are planned as on an empty machine, and so come out the same.

    Devices are checked before anything is downloaded, and each revision is resolved here once, for all restarts.
    With `alone`, this very process will be the worker, so devices keep the numbers that it already knows.
    Without `weights`, only configs are downloaded.
    """
    machine = Machine(request.held, request.free)
    for settings in request.models:
        check_devices(settings, partial(require_gpu, machine))
    workers = []
    for settings in request.models:
        if running := [each for each in request.unchanged if each.settings.served_name == settings.served_name]:
            model = PlannedModel.of(running[0], settings)
            model.files = replace(model.files, loras=hub.fetch_loras(settings.lora, weights))
            groups = [launch.label.split("+") for launch in running]
        else:
            model = PlannedModel.fetch(settings, weights)
            groups = assign_devices(model, machine)
            if model.is_spacy:
                spacy_files.check_gpus(settings, [group[0] for group in groups])
                model.warnings += spacy_files.unused_settings(settings)
        workers += [PlannedWorker(model, group) for group in groups]
    pools = share_memory(workers, machine)
    footprints = [{name: footprint(worker, name, machine) for name in worker.devices} for worker in workers]
    capacity = {name: machine.memory(name).free for name in request.held}
    launches = [_launch(worker, alone) for worker in workers]
    # A model that sleeps is often the only one awake, so only its own replicas split the cores.
    rivals = defaultdict(list)
    for launch in launches:
        rivals[launch.settings.served_name if launch.settings.idle_timeout else None].append(launch)
    for group in rivals.values():
        _share_cores(group)
    sleeping = {name for worker in workers if worker.model.settings.idle_timeout for name in worker.devices}
    free = {name: machine.memory(name).free for name in sleeping}
    return Plan(launches=launches, footprints=footprints, capacity=capacity, pools=pools, free=free)


def plan(models: list[ModelSettings], alone: bool = False, weights: bool = True) -> list[Launch]:
    """The launches of `plan_workers`, where no worker runs yet."""
    return plan_workers(PlanRequest(models=models), alone, weights).launches


def _launch(worker: PlannedWorker, alone: bool) -> Launch:
    settings, files, group = worker.model.settings, worker.model.files, worker.devices
    local = {name: name for name in group} if alone else local_names(group)
    changes = local_settings(settings, group, local) | {"revision": files.model.revision}
    backend = "cpu" if "cpu" in group else inventory.backend()
    environment = visibility.environment(group, backend, os.environ) | hub.environment()
    if worker.model.is_spacy and not settings.trust_remote_code:  # a saved transformer can ask for code from the hub
        environment["HF_HUB_OFFLINE"] = "1"
    return Launch(
        settings=settings.model_copy(update=changes),
        folder=files.model.folder,
        tokenizer_folder=files.tokenizer.folder if files.tokenizer else None,
        adapter_folder=files.adapter.folder if files.adapter else None,
        adapter_revision=files.adapter.revision if files.adapter else None,
        draft=_launch(PlannedWorker(draft, group), alone) if (draft := worker.model.draft) else None,
        lora_folders=files.loras,
        label="+".join(group),
        environment={} if alone else environment,
        memory={local[name]: part for name, part in worker.memory.items()},
        warnings=worker.model.warnings,
    )


def _share_cores(launches: list[Launch]) -> None:
    """Split the cores among CPU workers, since two thread pools that spin on one core are slower than either."""
    cores, usable = host.cores(), host.usable_cores()
    on_cpu = [launch for launch in launches if "cpu" in launch.label]
    if len(on_cpu) > 1:
        for index, launch in enumerate(on_cpu):
            start, stop = (len(cores) * edge // len(on_cpu) for edge in (index, index + 1))
            launch.cores = cores[start : max(stop, start + 1)]
    if "OMP_NUM_THREADS" in os.environ:
        return
    for launch in launches:
        stages = max(1, launch.label.count("cpu"))  # or ranks; each has a thread pool of its own
        if stages > 1 or usable < len(cores):
            pools = stages * max(1, len(on_cpu))
            launch.environment["OMP_NUM_THREADS"] = str(max(1, usable // pools))
