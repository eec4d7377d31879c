"""Which devices each of a model's workers gets."""

from workers.devices import budget, placement
from workers.devices.inventory import Device
from workers.devices.machine import Machine
from workers.plan.draft import Model
from workers.plan.memory import PROCESS_BYTES
from workers.protocol.errors import StartupError
from workers.protocol.settings import ModelSettings

AMPLE = 4  # a GPU this many times the size of a model's files holds it in any type, with its KV


def check_devices(settings: ModelSettings, machine: Machine) -> None:
    own = [] if settings.devices == "auto" else [name for group in settings.device_groups for name in group]
    limited = list(settings.max_memory) if isinstance(settings.max_memory, dict) else []
    for flag, names in (("--devices", own), ("--device-map", settings.mapped_gpus), ("--max-memory", limited)):
        for name in names:
            if name != "cpu" and name not in machine.gpus:
                choices = ", ".join([*machine.gpus, "cpu"])
                message = f"There is no device {name}, which {flag} names. Choose from: {choices}."
                advice = machine.warnings or ["If a GPU is missing, run `baton doctor`."]
                raise StartupError(" ".join([message, *advice]))
    for group in settings.device_groups if own else []:
        if strays := [name for name in settings.mapped_gpus if name not in group]:
            raise StartupError(
                f"--device-map uses {strays[0]}, which the worker on {'+'.join(group)} doesn't have. "
                "Leave out --devices, or join the map's GPUs with a plus."
            )


def choose_groups(model: Model, machine: Machine) -> list[list[str]]:
    """One list of devices for each worker."""
    settings = model.settings
    if settings.devices != "auto":
        return settings.device_groups
    gpus = [machine.describe(name) for name in machine.gpus]
    usable = sorted((gpu for gpu in gpus if not gpu.problem), key=lambda gpu: -gpu.total)
    names = [gpu.name for gpu in usable]
    if isinstance(settings.device_map, dict):
        groups = [settings.mapped_gpus or ([] if "" in settings.device_map else names[:1]) or ["cpu"]]
    elif len(usable) < 2 or all(_is_ample(model, gpu) for gpu in usable):
        groups = [[name] for name in names or ["cpu"]]
    else:
        groups = placement.group(names, lambda group: _fits(model, group, machine))

    model.warnings += machine.warnings
    for gpu in gpus:
        if gpu.problem:
            model.warnings.append(f"{gpu.name} is idle, since torch can't use it: {gpu.problem}. Run `baton doctor`.")
        elif not any(gpu.name in group for group in groups):
            why = "--device-map leaves it out" if isinstance(settings.device_map, dict) else "it has too little memory"
            model.warnings.append(f"{gpu.name} is idle, since {why}.")
    return groups


def _is_ample(model: Model, gpu: Device) -> bool:
    """Whether it surely fits, judged without the seconds that importing transformers takes."""
    settings, size = model.settings, model.file_bytes
    if not size or settings.max_context or settings.kv_memory:
        return False
    return budget.budget(gpu, settings) > AMPLE * (size + PROCESS_BYTES)


def _fits(model: Model, group: list[str], machine: Machine) -> bool:
    devices = [machine.describe(name) for name in group]
    dtype, placed = model.skeleton.arrange(devices, machine.describe("cpu"))
    return not placed.offloaded and placed.tokens >= model.skeleton.shape(dtype, devices[0].kind).tokens
