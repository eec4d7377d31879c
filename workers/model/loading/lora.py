"""Fits a LoRA adapter's tensors to a model's linear layers, or says why they don't fit."""

import io
import re
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from workers.checkpoint.lora import MERGE, LoraFiles
from workers.common.errors import StartupError
from workers.model.backends.plain.lora import LowRank, Target
from workers.model.probe import describe

PREFIX = "base_model.model."  # PEFT's wrapper
FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
COPY = re.compile(r"(.+?)(?:\.base_layer)?\.weight")  # PEFT saves a head's own weights beside an update to it
ROUNDING = 0.35  # of a row's length: 4 bits move it by about 0.1, and another token's row by about 1


def fit(files: LoraFiles, model: Any, targets: Mapping[str, Target], quantized: bool) -> dict[Target, LowRank]:
    """`targets` has the layers that can be adapted, by name. Raises StartupError."""
    config, subject = files.config, f"The adapter {files.name}"
    made_for = f" (it was made for {config.base_model_name_or_path})" if config.base_model_name_or_path else ""
    misfit = f"{subject} does not fit this model{made_for}"
    modules = {_short(name): module for name, module in model.named_modules()}
    by_short_name = {_short(name): target for name, target in targets.items()}

    factors: dict[str, dict[str, Tensor]] = {}
    for key, tensor in sorted(_tensors(files).items(), key=lambda each: "lora_embedding" not in each[0]):
        if ".experts." in key or "lora_embedding" in key:
            part = "experts" if ".experts." in key else "embeddings"
            raise StartupError(f"{subject} adapts the {part} ({key}), which --lora can't serve. {MERGE}")
        if match := FACTOR.fullmatch(key):
            factors.setdefault(match[1], {})[match[2]] = tensor
        elif not ((match := COPY.fullmatch(key)) and _is_copy(tensor, modules.get(_short(match[1])), quantized)):
            raise StartupError(f"{subject} has weights of its own for {key}, which --lora can't serve. {MERGE}")

    updates = {}
    for name, pair in factors.items():
        if len(pair) < 2:
            raise StartupError(f"{subject} has only one of the two matrices for {name}. Save it again.")
        a, b, rank = pair["A"], pair["B"], config.rank(name)
        if _short(name) not in modules:
            raise StartupError(f"{misfit}: the model has no {name}.")
        if (target := by_short_name.get(_short(name))) is None:
            if not b.any():  # never trained, as in the vision tower after training on text
                continue
            raise StartupError(
                f"{subject} adapts {name}, which is no linear layer that each token goes through. {MERGE}"
            )
        if rank < 1 or (a.shape, b.shape) != ((rank, target.inputs), (target.outputs, rank)):
            raise StartupError(
                f"{misfit}: {name} takes {target.inputs} numbers to {target.outputs}, and the adapter's matrices, "
                f"of rank {rank}, are {list(a.shape)} and {list(b.shape)}."
            )
        if not all(each.is_floating_point() and each.to(target.dtype).isfinite().all() for each in (a, b)):
            raise StartupError(f"{subject} has weights for {name} that are not finite numbers in {target.dtype}.")
        updates[target] = LowRank(a, b, config.scale(name))

    if not updates:
        raise StartupError(f"{subject} has no LoRA matrices for this model's layers. Save it again.")
    if lacking := [name for name, target in targets.items() if config.surely_adapts(name) and target not in updates]:
        raise StartupError(f"{misfit}: it has nothing for {lacking[0]}, which its `target_modules` names.")
    return updates


def _tensors(files: LoraFiles) -> dict[str, Tensor]:
    try:
        saved = (
            torch.load(io.BytesIO(files.weights), "cpu", weights_only=True) if files.pickled else load(files.weights)
        )
        return {key.removeprefix(PREFIX): tensor.detach() for key, tensor in saved.items()}
    except Exception as error:
        message = f"The weights of the adapter {files.name} can't be read ({describe(error)}). Save or copy it again."
        raise StartupError(message) from error


def _short(name: str) -> str:
    """A vision model's text layers have one name with its tower, another without, and a third in older releases."""
    return re.sub(r"^((model|language_model)\.)+", "", name)


def _is_copy(saved: Tensor, module: Any, quantized: bool) -> bool:
    """A quantised model has lost the exact values, so there each row need only be as near as rounding leaves it."""
    weight: Any = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.shape != saved.shape or weight.is_meta:
        return False
    if not quantized or saved.ndim != 2:
        return torch.equal(saved.to(weight.device, weight.dtype), weight)
    weight = weight.dequantize() if hasattr(weight, "__tensor_flatten__") else weight  # torchao's
    for rows in torch.arange(len(saved)).split(4096):
        theirs, own = saved[rows].float(), torch.nn.functional.embedding(rows.to(weight.device), weight).cpu()
        norms = theirs.norm(dim=1)
        if ((own - theirs).norm(dim=1) > ROUNDING * norms.clamp(min=norms.mean())).any():
            return False
    return True
