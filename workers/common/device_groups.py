"""Which devices each of a model's workers gets, and what it calls them.

These are the planner's rules that need no torch and no model files. `baton serve` and `baton doctor` apply them to
the machine that they measure, and `baton compose` to one that it is only told of.
"""

from collections.abc import Callable, Mapping
from typing import Any

from workers.common.errors import StartupError
from workers.common.settings import ModelSettings

Group = list[str]  # one worker's devices


def check_devices(settings: ModelSettings, check_gpu: Callable[[str, str], None]) -> None:
    """Refuse settings whose devices disagree. `check_gpu` gets each GPU that they name, and the flag that names it."""
    groups = [] if settings.devices == "auto" else settings.device_groups
    named = {
        "--devices": [name for group in groups for name in group],
        "--device-map": settings.mapped_gpus,
        "--max-memory": list(settings.max_memory) if isinstance(settings.max_memory, dict) else [],
    }
    for flag, names in named.items():
        for name in names:
            if name != "cpu":
                check_gpu(name, flag)
    if settings.split == "tensor":
        _check_tensor_split(settings, groups)
    for group in groups:
        if strays := [name for name in settings.mapped_gpus if name not in group]:
            raise StartupError(
                f"--device-map uses {strays[0]}, which the worker on {'+'.join(group)} doesn't have. "
                "Leave out --devices, or join the map's GPUs with a plus."
            )


def _check_tensor_split(settings: ModelSettings, groups: list[Group]) -> None:
    clashes = {
        "--device-map": settings.device_map,
        "--runner per-sequence": settings.runner == "per-sequence",
        "--adapter; merge the adapter with peft first": settings.adapter,
        "--lora, whose adapters are not cut between ranks as the weights are": settings.lora,
    }
    for words, given in clashes.items():
        if given:
            raise StartupError(f"--split tensor can't be used with {words}. Leave out one of the two.")
    for group in groups:
        if len(group) < 2:
            raise StartupError(
                f"--split tensor has nothing to split on {group[0]} alone. "
                "Join devices with a plus, like --devices cuda:0+cuda:1, or leave out --split."
            )
        if not group[0].startswith(("cuda", "cpu")):
            raise StartupError(f"--split tensor needs NCCL or gloo, which {group[0]} lacks. Use --split layers.")


def choose_groups(settings: ModelSettings, gpus: list[str], fits: Callable[[Group], bool] | None = None) -> list[Group]:
    """A group for each worker. `gpus` come largest first. Without `fits`, each is taken to hold the model alone."""
    if settings.devices != "auto":
        return settings.device_groups
    if settings.split == "tensor":
        _check_tensor_split(settings, [gpus or ["cpu"]])
        return [gpus]
    if isinstance(settings.device_map, dict):
        return [settings.mapped_gpus or ([] if "" in settings.device_map else gpus[:1]) or ["cpu"]]
    if fits is None or len(gpus) < 2:
        return [[name] for name in gpus or ["cpu"]]
    return _join(gpus, fits)


def _join(gpus: list[str], fits: Callable[[Group], bool]) -> list[Group]:
    """As many groups that fit as the GPUs allow. If none fits, one worker gets them all."""
    groups = [[gpu] for gpu in gpus if fits([gpu])]
    pending: list[str] = []
    for gpu in [gpu for gpu in gpus if [gpu] not in groups]:
        pending.append(gpu)
        if len(pending) > 1 and fits(pending):
            groups.append(pending)
            pending = []
    for at, gpu in enumerate(pending if groups else []):  # too few for a worker of their own, they add to others' KV
        joined = groups[-1 - at % len(groups)]
        if fits([*joined, gpu]):
            joined.append(gpu)
    return groups or [gpus]


def local_names(group: Group) -> dict[str, str]:
    """What each device is called in a worker that sees only these."""
    numbered = sorted((name for name in group if ":" in name), key=_index)
    return {name: name for name in group} | {name: f"{name.split(':')[0]}:{at}" for at, name in enumerate(numbered)}


def local_settings(settings: ModelSettings, group: Group, names: Mapping[str, str]) -> dict[str, Any]:
    """The settings that name devices, for the one worker on `group`, which knows them by `names`."""
    local = {"cpu": "cpu", "disk": "disk", **names}
    changes: dict[str, Any] = {"devices": "+".join(local[name] for name in group)}
    if isinstance(settings.device_map, dict):
        changes["device_map"] = {module: local[name] for module, name in settings.device_map.items()}
    if isinstance(settings.max_memory, dict):
        changes["max_memory"] = {local[name]: limit for name, limit in settings.max_memory.items() if name in local}
    return changes


def gpu_indexes(group: Group) -> list[int]:
    """The numbers of a group's GPUs, in the order in which its worker counts them."""
    return sorted(_index(name) for name in group if ":" in name)


def _index(name: str) -> int:
    return int(name.partition(":")[2])
