"""Loads the weights with an explicit device map, and verifies where they went."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM

from workers.hub import Source
from workers.protocol.errors import StartupError
from workers.protocol.settings import Launch
from workers.protocol.units import format_size

WORKING_MEMORY = 600 * 2**20  # kept free for activations and the libraries themselves


@dataclass(frozen=True)
class Loaded:
    model: Any
    dtype: torch.dtype
    device_map: dict[str, str]  # as verified
    weight_bytes: int
    kv_room: dict[torch.device, int]  # the bytes that each device can spare for the KV cache
    stages: int = 1  # how many batches can usefully be in flight at once
    warnings: tuple[str, ...] = ()

    @property
    def input_device(self) -> torch.device:
        device: torch.device = self.model.get_input_embeddings().weight.device
        return device


def load(source: Source, launch: Launch) -> Loaded:
    settings = launch.settings
    device = torch.device(settings.devices)
    automatic = torch.float32 if device.type == "cpu" else torch.bfloat16
    dtype = automatic if settings.dtype == "auto" else getattr(torch, settings.dtype)
    try:
        config = AutoConfig.from_pretrained(source.folder)
        with init_empty_weights():
            skeleton = AutoModelForCausalLM.from_config(config, dtype=dtype)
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

    model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=dtype, device_map={"": device}).eval()
    for name, parameter in model.named_parameters():
        if parameter.device != device:
            raise StartupError(f"{name} was loaded on {parameter.device} instead of {device}.")
    return Loaded(model, dtype, {"": str(device)}, weight_bytes, {device: free - weight_bytes - WORKING_MEMORY})
