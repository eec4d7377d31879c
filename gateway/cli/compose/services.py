"""Turns the models' settings into worker containers. With no torch here, it can't tell what fits where."""

import json
import os
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from gateway.cli.options import flag
from workers.protocol.errors import StartupError
from workers.protocol.settings import ModelSettings

PATH_SETTINGS = ("model", "adapter", "tokenizer", "chat_template")  # those that may name something on this machine
SHARED = 0.9  # of a device, for all the workers on it


@dataclass
class Worker:
    name: str
    gpus: list[str]  # the host's ids
    arguments: list[str]  # for `baton worker`
    mounts: dict[str, str]  # by their place in the container
    threads: int | None


def find_gpus() -> list[str]:
    """The ids of this machine's NVIDIA GPUs, within CUDA_VISIBLE_DEVICES."""
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    try:
        command = [program, "--query-gpu=index", "--format=csv,noheader"]
        found = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        raise StartupError("nvidia-smi failed, so the GPUs can't be counted. Fix the driver, or give --gpus.") from None
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return found
    # Like CUDA, stop at the first id that names no GPU.
    ids = (each.strip() for each in visible.split(","))
    return list(takewhile(lambda each: each in found or each.startswith(("GPU-", "MIG-")), ids))


def plan_workers(models: list[ModelSettings], ids: list[str] | None) -> tuple[list[Worker], list[str]]:
    """The workers, and what the user should know of the choices made for them."""
    places = [(settings, group) for settings in models for group in _groups(settings, ids)]
    shares, notes = _share_memory(places)
    on_cpu = sum("cpu" in group for _, group in places)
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
        gpus = [ids[index] if ids else str(index) for index in _indexes(group)]
        name += f"-{seen[name]}" if seen[name] > 1 else ""
        workers.append(Worker(name, gpus, arguments, mounts, None if gpus else threads))
    return workers, notes


def _groups(settings: ModelSettings, ids: list[str] | None) -> list[list[str]]:
    """One list of devices for each worker. With no GPUs known, those that the settings name are taken on trust."""
    gpus = [f"cuda:{index}" for index in range(len(ids or []))]
    if settings.devices != "auto":
        groups = settings.device_groups
    elif isinstance(settings.device_map, dict):
        groups = [settings.mapped_gpus or ([] if "" in settings.device_map else gpus[:1]) or ["cpu"]]
    else:
        groups = [[name] for name in gpus or ["cpu"]]
    limited = list(settings.max_memory) if isinstance(settings.max_memory, dict) else []
    for name in (*(name for group in groups for name in group), *limited):
        if name != "cpu" and not name.startswith("cuda:"):
            raise StartupError(f"The images are for CPUs and NVIDIA GPUs, not {name}. Use `baton serve` for that.")
        if name != "cpu" and ids is not None and name not in gpus:
            raise StartupError(f"There is no device {name}. Choose from: {', '.join([*gpus, 'cpu'])}; or raise --gpus.")
    for group in groups:
        if strays := [name for name in settings.mapped_gpus if name not in group]:
            raise StartupError(
                f"--device-map uses {strays[0]}, which the worker on {'+'.join(group)} doesn't have. "
                "Leave out --devices, or join the map's GPUs with a plus."
            )
    return groups


def _share_memory(places: list[tuple[ModelSettings, list[str]]]) -> tuple[dict[str, float], list[str]]:
    """Containers know nothing of each other, and the first to load would fill a GPU with KV."""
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


def _indexes(group: list[str]) -> list[int]:
    return sorted(int(name.partition(":")[2]) for name in group if name != "cpu")


def _arguments(settings: ModelSettings, group: list[str]) -> tuple[list[str], dict[str, str]]:
    """The settings as a container sees them: its GPUs count from 0, and this machine's files are mounted."""
    local = {"cpu": "cpu", "disk": "disk"} | {f"cuda:{index}": f"cuda:{at}" for at, index in enumerate(_indexes(group))}
    values = settings.model_dump(exclude_unset=True, exclude_none=True)
    values["devices"] = "+".join(local[name] for name in group)
    if isinstance(settings.device_map, dict):
        values["device_map"] = {module: local[name] for module, name in settings.device_map.items()}
    if isinstance(limits := settings.max_memory, dict):
        values["max_memory"] = {local[name]: limit for name, limit in limits.items() if name in local}
    elif limits is not None:
        values["max_memory"] = f"{limits}B" if isinstance(limits, int) else f"{limits:f}"
    if settings.kv_memory:
        values["kv_memory"] = f"{settings.kv_memory}B"
    mounts = {}
    for name in PATH_SETTINGS:
        # os.path, since pathlib raises on a template's text, which is too long for a path.
        if name in values and os.path.exists(path := os.path.expanduser(values[name])):  # noqa: PTH110, PTH111
            values[name] = f"/files/{name}"
            mounts[values[name]] = Path(path).resolve().as_posix()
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
