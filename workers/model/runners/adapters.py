"""Gives a worker its LoRA adapters: whether its runner takes any, the room for them, and what to warn of."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from workers.checkpoint.lora import LoraFiles, read_lora, reserved_bytes
from workers.checkpoint.weight_files import read_json
from workers.engine.adapters import Adapter, Adapters
from workers.model.loading import Loaded
from workers.model.runners.build import Built
from workers.model.runners.lora import AdapterBank
from workers.protocol.launch import Launch
from workers.protocol.messages import AdapterInfo


def load_adapters(
    loaded: Loaded, built: Built, launch: Launch, tokenizer: Any
) -> tuple[Adapters, dict[str, AdapterInfo]]:
    """What takes a worker's adapters, now and in a reload, and those that it starts with by name."""
    settings, bank = launch.settings, built.paged and built.paged.adapted
    reserved = reserved_bytes(settings.lora_memory, launch.lora_folders)

    def room(held: int) -> int:
        """What was kept for them, and what the KV cache has left. On a GPU, half of its margin will do too."""
        left = reserved + max(0, sum(loaded.kv_room.values()) - built.capacity.kv_bytes) - held
        if (device := loaded.input_device).type == "cuda" and not (settings.max_memory or launch.memory):
            return max(left, torch.accelerator.get_memory_info(device)[0] // 2)
        return left

    def load(files: LoraFiles) -> Adapter:
        assert isinstance(bank, AdapterBank)
        adapter = bank.load(files, room, quantized=bool(loaded.deployment.quantization))
        adapter.info.warnings += _doubts(files, launch, tokenizer.chat_template)
        return adapter

    if loaded.ranks.size > 1:
        adapters = Adapters.refusing("the model is split by tensor")
    elif bank is None:
        adapters = Adapters.refusing(f"that needs the paged runner, and {built.reason.partition(';')[0]}")
    else:
        adapters = Adapters(load)
    return adapters, {name: adapters.add(read_lora(name, folder)) for name, folder in launch.lora_folders.items()}


def _doubts(files: LoraFiles, launch: Launch, template: object) -> list[str]:
    """What the tensors' shapes can't show. Copies of a model go by many names, so these are not refused."""
    warnings, made_for, model = [], files.config.base_model_name_or_path, launch.settings.model
    if made_for and Path(made_for).name.lower() not in (Path(model).name.lower(), launch.folder.name.lower()):
        warnings.append(f"The adapter {files.name} was made for {made_for}. Check that {model} is the same model.")
    if not launch.settings.chat_template and _template(files.folder) not in (None, template):
        warnings.append(f"The adapter {files.name} has its own chat template, but its requests get the model's.")
    return warnings


def _template(folder: Path) -> object:
    with suppress(OSError, ValueError):
        return (folder / "chat_template.jinja").read_text()
    return read_json(folder / "tokenizer_config.json").get("chat_template")
