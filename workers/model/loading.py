"""Loads the weights with an explicit device map, and verifies where they went."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig

from workers.hub import Source
from workers.model.tasks import auto_class, detect_task
from workers.protocol.deployment import Deployment
from workers.protocol.errors import StartupError
from workers.protocol.settings import Launch, Task
from workers.protocol.units import format_size

WORKING_MEMORY = 600 * 2**20  # kept free for activations and the libraries themselves


@dataclass(frozen=True)
class Loaded:
    model: Any
    task: Task
    identity: str  # equal wherever the weights are: it covers their revision, adapter and quantisation
    deployment: Deployment  # as verified; what the runner decides is filled in later
    kv_room: dict[torch.device, int]  # the bytes that each device can spare for the KV cache
    stages: int = 1  # how many batches can usefully be in flight at once

    @property
    def input_device(self) -> torch.device:
        device: torch.device = self.model.get_input_embeddings().weight.device
        return device


def load(launch: Launch) -> Loaded:
    settings = launch.settings
    source = Source(launch.folder, settings.revision)
    trust = settings.trust_remote_code
    device = torch.device(settings.devices)
    automatic = torch.float32 if device.type == "cpu" else torch.bfloat16
    dtype = automatic if settings.dtype == "auto" else getattr(torch, settings.dtype)
    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=trust)
        task = detect_task(config, source.folder, settings)
        with init_empty_weights():
            skeleton = auto_class(task, config).from_config(config, dtype=dtype, trust_remote_code=trust)
        skeleton.tie_weights()
    except (OSError, ValueError) as error:
        raise StartupError(f"{settings.model} is not a model that transformers can load: {error}") from error

    weight_bytes = skeleton.get_memory_footprint()
    if device.type == "cpu":
        free = int(psutil.virtual_memory().available * launch.memory_share)
    else:
        free = torch.cuda.mem_get_info(device)[0]
    free = min(free, settings.max_memory or free)
    if weight_bytes + WORKING_MEMORY >= free:
        raise StartupError(
            f"Not enough memory on {launch.label}: {settings.model} needs {format_size(weight_bytes)} for weights and "
            f"{format_size(WORKING_MEMORY)} to work in, and {format_size(free)} is available. "
            "Use a smaller model or --dtype, or raise --max-memory."
        )

    model = (
        auto_class(task, config)
        .from_pretrained(source.folder, trust_remote_code=trust, dtype=dtype, device_map={"": device})
        .eval()
    )
    for name, parameter in model.named_parameters():
        if parameter.device != device:
            raise StartupError(f"{name} was loaded on {parameter.device} instead of {device}.")
    deployment = Deployment(
        device_map={"": str(device)}, dtype=str(dtype).removeprefix("torch."), weight_bytes=weight_bytes
    )
    return Loaded(model, task, source.identity, deployment, {device: free - weight_bytes - WORKING_MEMORY})
