"""Gives an engine its cache on disk, under a name for everything that decides the bits of a page."""

import hashlib
import platform
import sys
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import torch

from workers.common.errors import StartupError
from workers.common.settings import KV_DIR_SIZE, ModelSettings
from workers.common.units import format_size
from workers.engine.disk.folder import HEADER, KEPT, Folder
from workers.engine.disk.items import Tensors
from workers.model.backends.cpu import build
from workers.model.capacity import context_limit
from workers.model.runners.build import Built
from workers.model.runners.paged import PagedModel
from workers.model.runners.pool_bytes import PoolBytes
from workers.model.runners.split import SplitBytes

LIBRARIES = ("torch", "transformers", "triton", "torchao", "peft")
SOURCES = Path(__file__).parents[2]


def attach(built: Built, settings: ModelSettings, weights: str) -> str:
    """`weights` names the model's files and quantisation. Returns words for /status."""
    assert settings.kv_dir is not None and built.paged is not None  # the other runner refuses it
    layers, pools = [*built.paged.layers, *built.kept], [*built.paged.caches, *built.kept.values()]
    own = PoolBytes(layers, pools, bool(built.capacity.window_pages), built.capacity.max_batch)
    ranks, limit = built.paged.ranks, settings.kv_dir_size or KV_DIR_SIZE
    tensors: Tensors = SplitBytes(own, ranks) if ranks.size > 1 else own
    if (least := sum(HEADER.size + size for size in tensors.sizes.values()) / KEPT) > limit:
        raise StartupError(f"--kv-dir-size is too small for the shortest prefix, which takes {format_size(least)}.")
    facts = [weights, context_limit(built.paged.model.config, settings), built.paths.notes, tensors.sizes]
    identity = hashlib.sha256(repr([*facts, *_arithmetic(built.paged), CODE]).encode()).digest()
    built.engine.keep_on_disk(tensors, Folder(settings.kv_dir, limit, identity))
    return f"{settings.kv_dir}, up to {format_size(limit)}"


def _arithmetic(paged: PagedModel) -> list[object]:
    """The types, the split and the hardware. Which of several like GPUs it is makes no difference."""
    devices = {layer.device for layer in paged.layers} | {each.device for each in paged.model.parameters()}
    layers = [replace(layer, states=0, device=torch.device(layer.device.type)) for layer in paged.layers]
    return [paged.model.dtype, layers, paged.ranks.size, sys.byteorder, sorted(set(map(_hardware, devices)))]


def _hardware(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return str(torch.get_device_module(device).get_device_name(device))
    if device.type == "cpu":
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {build.kernels_name()}"
    return device.type


def _code() -> str:
    """Baton's own source, so that nobody has to remember a version when a kernel changes; and the libraries'."""
    digest = hashlib.sha256()
    for path in sorted(path for part in ("model", "engine", "checkpoint") for path in (SOURCES / part).rglob("*.py")):
        digest.update(path.read_bytes())
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            digest.update(f"{name} {metadata.version(name)}".encode())
    return digest.hexdigest()


CODE = _code()  # at import, since a process may outlive an upgrade of its files
