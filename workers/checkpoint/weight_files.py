"""Which of a folder's files hold the weights that are loaded. Folders often have others, such as a second copy."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from workers.checkpoint.gguf import index as gguf_index

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def checkpoint_files(folder: Path) -> list[Path]:
    """The files that a model's weights are loaded from. Some may not be here yet."""
    if index := gguf_index.read(folder):
        return index.files
    stated = read_json(folder / "config.json").get("transformers_weights")
    return first_saved(folder, (stated.removesuffix(".index.json"),) if isinstance(stated, str) else WEIGHTS)


def first_saved(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """The first of these files that is there, or the shards that its index names."""
    for name in names:
        if (folder / name).is_file():
            return [folder / name]
        if isinstance(shards := read_json(folder / f"{name}.index.json").get("weight_map"), dict):
            return [folder / each for each in sorted(set(map(str, shards.values())))]
    return []


def read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is missing or damaged, which loading explains better."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
