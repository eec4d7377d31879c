"""Turns the models' settings into worker containers, by the planner's rules in `workers.common.device_groups`.

The file may be for another machine, so nothing is measured, and each GPU is taken to hold a whole model.
"""

import importlib
import json
import os
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from gateway.cli.options import flag
from workers.common.device_groups import Group, check_devices, choose_groups, gpu_indexes, local_names, local_settings
from workers.common.errors import StartupError
from workers.common.model_paths import on_disk
from workers.common.settings import ModelSettings

PATH_SETTINGS = ("model", "adapter", "draft", "tokenizer", "chat_template")  # each may name something on this machine
KV_VOLUME = "/kv"
SHARED = 0.9  # of a device, for all the workers on it


@dataclass
class WorkerContainer:
    """One `baton worker` service of a Compose file."""

    name: str
    gpus: list[str]  # the host's ids
    arguments: list[str]  # for `baton worker`
    mounts: dict[str, str]  # by their place in the container
    threads: int | None
    shared_memory: str | None  # the size of /dev/shm, if Docker's 64 MB won't do

    @property
    def keeps_kv(self) -> bool:
        return any(each.startswith("--kv-dir=") for each in self.arguments)


def find_gpus() -> list[str]:
    """The ids of this machine's NVIDIA GPUs, within CUDA_VISIBLE_DEVICES."""
    found = [str(index) for index in range(_count_gpus())]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return found
    # Like CUDA, stop at the first id that names no GPU.
    ids = (each.strip() for each in visible.split(","))
    return list(takewhile(lambda each: each in found or each.startswith(("GPU-", "MIG-")), ids))


def _count_gpus() -> int:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:  # as on a Mac, and in the gateway's image
        return 0
    try:
        nvml.nvmlInit()
        try:
            return int(nvml.nvmlDeviceGetCount())
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return 0
        raise StartupError(f"NVIDIA's driver can't count the GPUs ({error}). Fix it, or give --gpus.") from None


def plan_containers(models: list[ModelSettings], ids: list[str] | None) -> tuple[list[WorkerContainer], list[str]]:
    """The workers, and what the user should know of the choices made for them."""
    places = [(settings, group) for settings in models for group in _groups(settings, ids)]
    shares, notes = _share_memory(places)
    on_cpu = sum(len(group) if each.split == "tensor" else 1 for each, group in places if "cpu" in group)
    # Thread pools that spin on the same cores are slower than one alone.
    threads = max(1, (os.cpu_count() or 1) // on_cpu) if on_cpu > 1 else None
    seen: Counter[str] = Counter()
    workers = []
    for settings, group in places:
        name = "-".join(["worker", *dict.fromkeys(device.replace("cuda:", "gpu") for device in group)])
        seen[name] += 1
        if settings.max_memory is None and (own := {each: shares[each] for each in group if each in shares}):
            settings = settings.model_copy(update={"max_memory": own})
        arguments, mounts = _arguments(settings, group)
        gpus = [ids[index] if ids else str(index) for index in gpu_indexes(group)]
        name += f"-{seen[name]}" if seen[name] > 1 else ""
        shared = f"{len(gpus)}gb" if gpus and settings.split == "tensor" else None
        workers.append(WorkerContainer(name, gpus, arguments, mounts, None if gpus else threads, shared))
    return workers, notes


def _groups(settings: ModelSettings, ids: list[str] | None) -> list[Group]:
    """A group for each worker. With no GPUs known, those that the settings name are taken on trust."""
    gpus = [f"cuda:{index}" for index in range(len(ids or []))]

    def check_gpu(name: str, _flag: str) -> None:
        if not name.startswith("cuda:"):
            raise StartupError(f"The images are for CPUs and NVIDIA GPUs, not {name}. Use `baton serve` for that.")
        if ids is not None and name not in gpus:
            raise StartupError(f"There is no device {name}. Choose from: {', '.join([*gpus, 'cpu'])}; or raise --gpus.")

    check_devices(settings, check_gpu)
    return choose_groups(settings, gpus)


def _share_memory(places: list[tuple[ModelSettings, Group]]) -> tuple[dict[str, float], list[str]]:
    """An equal share of each GPU that containers have in common, or the first to load would fill it with KV."""
    shares, notes = {}, []
    for device in sorted({name for _, group in places for name in group} - {"cpu"}):
        tenants = [settings for settings, group in places if device in group]
        unbounded = [each for each in tenants if not (each.kv_memory or _limit(each, device))]
        if len(tenants) == 1 or not unbounded:
            continue
        if any(each.max_memory is not None or each.kv_memory for each in tenants):
            raise StartupError(f"Workers share {device}, so give {unbounded[0].served_name} a max_memory for it too.")
        shares[device] = round(SHARED / len(tenants), 3)
        notes.append(f"{len(tenants)} workers get {shares[device]:.0%} of {device} each. max_memory changes that.")
    return shares, notes


def _limit(settings: ModelSettings, device: str) -> float | None:
    return settings.max_memory.get(device) if isinstance(settings.max_memory, dict) else settings.max_memory


def _arguments(settings: ModelSettings, group: Group) -> tuple[list[str], dict[str, str]]:
    """The settings as a container sees them: its GPUs count from 0, and this machine's files are mounted."""
    values = settings.model_dump(exclude_unset=True, exclude_none=True)
    values |= local_settings(settings, group, local_names(group))
    if isinstance(limit := settings.max_memory, int | float):
        values["max_memory"] = f"{limit}B" if isinstance(limit, int) else f"{limit:f}"
    if settings.kv_memory:
        values["kv_memory"] = f"{settings.kv_memory}B"
    if settings.kv_dir:  # in a volume, since a container's user could not write to this machine's folder
        values["kv_dir"] = KV_VOLUME + Path(settings.kv_dir).expanduser().resolve().as_posix()
    if settings.kv_dir_size:
        values["kv_dir_size"] = f"{settings.kv_dir_size}B"
    mounts = {}
    for name in PATH_SETTINGS:
        if name in values and (found := on_disk(values[name])):
            mounts[f"/files/{name}"], values[name] = Path(found[0]).resolve().as_posix(), f"/files/{name}{found[1]}"
    for number, (name, source) in enumerate(settings.lora.items()):
        if (folder := Path(source).expanduser()).exists():
            values["lora"][name] = f"/files/lora-{number}"  # since a name may hold any character
            mounts[values["lora"][name]] = folder.resolve().as_posix()
    if "/files/model" in mounts:
        values["name"] = settings.served_name
    model = [values.pop("model")] if "model" in values else []
    return [*model, *(_flag(name, value) for name, value in values.items() if value != {})], mounts


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    if isinstance(value, list):
        if any("," in str(each) for each in value):
            raise StartupError(f"{flag(name)} separates its values with commas, so none of them may have one.")
        value = ",".join(map(str, value))
    return f"{flag(name)}={json.dumps(value) if isinstance(value, dict) else value}"
