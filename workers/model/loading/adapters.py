"""Merges a PEFT adapter into a model's weights, after which it costs nothing."""

import importlib.util
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn

from workers.checkpoint.lora import refuse_unmergeable
from workers.checkpoint.weight_files import ADAPTER_WEIGHTS
from workers.common.errors import StartupError


def check(kinds: set[str]) -> None:
    if importlib.util.find_spec("peft") is None:
        raise StartupError("An adapter needs peft. Install it with: pip install peft")
    if "disk" in kinds:
        raise StartupError("An adapter can't be merged into modules on disk. Merge it with peft first and serve that.")


def is_for_whole_model(folder: Path) -> bool:
    """Whether it was trained on a vision model with its tower, in which the text layers have other names."""
    with suppress(OSError, SafetensorError), safe_open(folder / ADAPTER_WEIGHTS[0], "pt") as saved:  # `merge` explains
        names: list[str] = saved.keys()
        return any(".language_model." in name or ".visual." in name for name in names)
    return False


def merge(model: Any, folder: Path, name: str) -> Any:
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise StartupError(f"The adapter {name} adds a learnt prompt, which can't be merged. Use one such as LoRA.")
    refuse_unmergeable(name, vars(config))
    misfit = f"The adapter {name} does not fit this model (it was made for {config.base_model_name_or_path})"
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    try:
        wrapped = PeftModel(model, config)
        result = wrapped.load_adapter(str(folder), "default", torch_device="cpu")
    except (ValueError, RuntimeError) as error:
        raise StartupError(f"{misfit}: {' '.join(str(error).split())[:300]}") from error
    if strays := [*result.missing_keys, *result.unexpected_keys]:  # peft would go on with part of the adapter
        raise StartupError(f"{misfit}: {len(strays)} tensors don't match, such as {strays[0]}.")

    adapted = model.get_input_embeddings() is not embeddings or model.get_output_embeddings() is not head
    if adapted and head is not None and head.weight is embeddings.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())  # or merging into one would change the other
    return wrapped.merge_and_unload().eval()
