"""Turns the models' settings into workers. The supervisor runs this in a short-lived process.

It imports torch only if there may be a GPU, and transformers only if a model's exact size decides something.
"""

import os
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from workers import hub
from workers.devices import budget, drivers, host, inventory, placement, visibility
from workers.devices.inventory import Device
from workers.devices.shape import weight_bytes
from workers.protocol.errors import StartupError
from workers.protocol.settings import Footprint, Launch, ModelSettings, Plan, PlanRequest

if TYPE_CHECKING:
    from workers.model.loading.skeleton import Skeleton

PROCESS_BYTES = 2**30  # what a worker takes of a device besides its model, roughly
AMPLE = 4  # a GPU this many times the size of a model's files holds it in any type, with its KV


def plan(models: list[ModelSettings], alone: bool = False, weights: bool = True) -> list[Launch]:
    """Devices are checked before anything is downloaded. Each revision is resolved here once, for all restarts.

    With `alone`, this very process will be the worker, so devices keep the numbers that it already knows.
    Without `weights`, only configs are downloaded.
    """
    return _launches(_workers(PlanRequest(models=models), _Machine({}), weights), alone)


def replan(request: PlanRequest) -> Plan:
    """The same plan as on an empty machine, with the figures that say what can load beside the running workers."""
    machine = _Machine(request.held)
    workers = _workers(request, machine, weights=True)
    footprints = [{name: _footprint(worker, name, machine) for name in worker.devices} for worker in workers]
    capacity = {name: machine.memory(name).free for name in request.held}
    return Plan(launches=_launches(workers, alone=False), footprints=footprints, capacity=capacity)


def _workers(request: PlanRequest, machine: "_Machine", weights: bool) -> list["_Worker"]:
    for settings in request.models:
        _check_devices(settings, machine)
    workers = []
    for settings in request.models:
        if running := [each for each in request.unchanged if each.settings.served_name == settings.served_name]:
            job = _Job(settings, hub.files_of(running[0]), running[0].warnings)
            groups = [launch.label.split("+") for launch in running]
        else:
            job = _Job(settings, hub.fetch_all(settings, weights))
            groups = _groups(job, machine)
        workers += [_Worker(job, group) for group in groups]
    _share_memory(workers, machine)
    return workers


def _launches(workers: list["_Worker"], alone: bool) -> list[Launch]:
    launches = [_launch(worker, alone) for worker in workers]
    _share_cores(launches)
    return launches


class _Machine:
    """Asks about each device once, and only if it must. What our own workers hold counts as free."""

    def __init__(self, held: dict[str, int]) -> None:
        self.held = held
        self.describe = cache(lambda name: self._vacated(inventory.describe(name)))

    def memory(self, name: str) -> Device:
        """As `describe`, but a CPU is measured without torch."""
        return self._vacated(Device(name, *host.memory())) if name == "cpu" else self.describe(name)

    def _vacated(self, device: Device) -> Device:
        return replace(device, free=min(device.total, device.free + self.held.get(device.name, 0)))

    @cached_property
    def gpus(self) -> list[str]:
        return inventory.gpu_names()

    @cached_property
    def unusable(self) -> list[str]:
        idle = drivers.unusable(drivers.find_cards(), inventory.backend(), bool(self.gpus))
        return idle + visibility.unseen(self.gpus, inventory.backend(), os.environ)


@dataclass
class _Job:
    settings: ModelSettings
    files: hub.Files
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def skeleton(self) -> "Skeleton":
        from workers.model.loading.skeleton import Skeleton

        return Skeleton(self.settings, self.files.model.folder)


@dataclass
class _Worker:
    job: _Job
    devices: list[str]
    memory: dict[str, int] = field(default_factory=dict)


def _check_devices(settings: ModelSettings, machine: _Machine) -> None:
    own = [] if settings.devices == "auto" else [name for group in settings.device_groups for name in group]
    limited = list(settings.max_memory) if isinstance(settings.max_memory, dict) else []
    for flag, names in (("--devices", own), ("--device-map", settings.mapped_gpus), ("--max-memory", limited)):
        for name in names:
            if name != "cpu" and name not in machine.gpus:
                choices = ", ".join([*machine.gpus, "cpu"])
                message = f"There is no device {name}, which {flag} names. Choose from: {choices}."
                raise StartupError(" ".join([message, *machine.unusable]))
    for group in settings.device_groups if own else []:
        if strays := [name for name in settings.mapped_gpus if name not in group]:
            raise StartupError(
                f"--device-map uses {strays[0]}, which the worker on {'+'.join(group)} doesn't have. "
                "Leave out --devices, or join the map's GPUs with a plus."
            )


def _groups(job: _Job, machine: _Machine) -> list[list[str]]:
    """One list of devices for each worker."""
    settings = job.settings
    if settings.devices != "auto":
        return settings.device_groups
    gpus = [machine.describe(name) for name in machine.gpus]
    usable = sorted((gpu for gpu in gpus if not gpu.problem), key=lambda gpu: -gpu.total)
    names = [gpu.name for gpu in usable]
    if isinstance(settings.device_map, dict):
        groups = [settings.mapped_gpus or ([] if "" in settings.device_map else names[:1]) or ["cpu"]]
    elif len(usable) < 2 or all(_is_ample(job, gpu) for gpu in usable):
        groups = [[name] for name in names or ["cpu"]]
    else:
        groups = placement.group(names, lambda group: _fits(job, group, machine))

    job.warnings += machine.unusable
    for gpu in gpus:
        if gpu.problem:
            job.warnings.append(f"{gpu.name} is idle, since torch can't use it: {gpu.problem}. Run `baton doctor`.")
        elif not any(gpu.name in group for group in groups):
            why = "--device-map leaves it out" if isinstance(settings.device_map, dict) else "it has too little memory"
            job.warnings.append(f"{gpu.name} is idle, since {why}.")
    return groups


def _is_ample(job: _Job, gpu: Device) -> bool:
    settings, size = job.settings, job.files.model.weight_bytes
    if not size or settings.max_context or settings.kv_memory:
        return False
    return budget.budget(gpu, settings) > AMPLE * (size + PROCESS_BYTES)


def _fits(job: _Job, group: list[str], machine: _Machine) -> bool:
    devices = [machine.describe(name) for name in group]
    dtype, placed = job.skeleton.arrange(devices, machine.describe("cpu"))
    return not placed.offloaded and placed.tokens >= job.skeleton.shape(dtype, devices[0].kind).tokens


def _share_memory(workers: list[_Worker], machine: _Machine) -> None:
    """Left to itself, the first worker to load would fill a device with KV."""
    for name in {name for worker in workers for name in worker.devices}:
        tenants = [worker for worker in workers if name in worker.devices]
        if len(tenants) > 1:
            device = machine.memory(name)
            claims = [_claim(worker, device, machine) for worker in tenants]
            memory = budget.budget(device, ModelSettings())
            for worker, part in zip(tenants, budget.share(memory, claims), strict=True):
                worker.memory[name] = part


def _claim(worker: _Worker, device: Device, machine: _Machine) -> budget.Claim:
    settings, size = worker.job.settings, worker.job.files.model.weight_bytes
    most = budget.stated_limit(settings, device.name, device.total)
    if device.kind == "cpu" and size:  # the files' size will do: a CPU's KV cache is small unless asked for
        widened = 2 if settings.dtype in ("auto", "float32") and not settings.quantize else 1
        weights = 0 if settings.device_map == "auto" else size * (widened if settings.dtype == "float32" else 1)
        return budget.Claim(weights + PROCESS_BYTES + (settings.kv_memory or 0), most, size * widened - weights)
    skeleton = worker.job.skeleton
    dtype, placed = skeleton.arrange([machine.describe(name) for name in worker.devices], machine.describe("cpu"))
    shape, use = skeleton.shape(dtype, device.kind), placed.uses[device.name]
    kv = shape.tokens * use.token_bytes
    full = use.weights + use.working + kv
    wish = 0 if settings.max_context or settings.kv_memory else kv  # without these, the context can shrink
    if settings.device_map == "auto":  # and its layers can leave
        wish += weight_bytes(part for part in shape.parts if part.layer and placed.places[part.name] == device.name)
    if settings.kv_memory or skeleton.task != "generate":  # it has no use for more, beyond some slack
        most = min(most or device.total, full + PROCESS_BYTES + weight_bytes(shape.parts) // 10)
    return budget.Claim(full - wish, most, wish)


def _footprint(worker: _Worker, name: str, machine: _Machine) -> Footprint:
    """With less room than this, a worker would start with a smaller KV cache, and keep it."""
    settings = worker.job.settings
    limit = budget.stated_limit(settings, name, machine.memory(name).total) if settings.max_memory else None
    if name not in machine.held:
        return Footprint(size=0, limit=limit)
    device = machine.memory(name)
    size = budget.budget(device, settings, worker.memory.get(name))
    claim = _claim(worker, device, machine)
    if device.kind == "cpu":  # its KV cache doesn't fill the memory, and a full context is seldom as large as weights
        size = min(size, claim.need + claim.wish + (0 if settings.kv_memory else worker.job.files.model.weight_bytes))
    return Footprint(size=claim.capped(size), limit=limit)


def _launch(worker: _Worker, alone: bool) -> Launch:
    settings, files, group = worker.job.settings, worker.job.files, worker.devices
    local = {"cpu": "cpu", "disk": "disk"} | (
        {name: name for name in group} if alone else visibility.local_names(group)
    )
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
        warnings=worker.job.warnings,
    )


def _share_cores(launches: list[Launch]) -> None:
    """CPU workers split the cores, since two thread pools that spin on one core are slower than either."""
    cores, quota = host.cores(), host.cpu_quota()
    on_cpu = [launch for launch in launches if "cpu" in launch.label]
    for index, launch in enumerate(on_cpu if len(on_cpu) > 1 else []):
        start, stop = (len(cores) * edge // len(on_cpu) for edge in (index, index + 1))
        launch.cores = cores[start : max(stop, start + 1)]
    for launch in launches if "OMP_NUM_THREADS" not in os.environ else []:
        stages = max(1, launch.label.count("cpu"))  # each has a thread pool of its own
        if stages > 1 or (quota and quota < len(cores)):
            pools = stages * max(1, len(on_cpu))
            launch.environment["OMP_NUM_THREADS"] = str(max(1, min(quota or len(cores), len(cores)) // pools))
