"""Puts a checkpoint's quantised weights into a model without ever widening them.

transformers loads the rest, and in place of each of these a tensor that has the right shape but no memory.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from workers.checkpoint.quantized import StoredWeight
from workers.checkpoint.quantized.weight import Stored
from workers.common.errors import StartupError
from workers.model import experts
from workers.model.backends.cpu.linear import PackedLinear, pack_linears
from workers.model.backends.cpu.memory import Arena
from workers.model.backends.cpu.packing import PackedMatrix
from workers.model.backends.cpu.stacks import PackedStack
from workers.model.loading.contents import Contents
from workers.model.loading.verify import part_of
from workers.model.quantized import QuantizedLinear, QuantizedStack

ROUNDING = 0.05  # of a product's size. Rounding its inputs to 8 bits costs a tenth of this


def placeholder(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and not any(tensor.stride())


def from_contents(empty: Any, contents: Contents, folder: Path, dtype: torch.dtype, **options: Any) -> Any:
    """`from_pretrained`, for a model like `empty`."""
    config, stated = copy.deepcopy(empty.config), None
    for each in (config, config.get_text_config(decoder=True)):  # or transformers would want a library for it
        stated = vars(each).pop("quantization_config", stated)
    if (folder / "generation_config.json").is_file():
        options["generation_config"] = GenerationConfig.from_pretrained(folder)
    tensors = contents.plain | {name: placeholder(empty.get_parameter(name).shape, dtype) for name in contents.packed}
    model, info = type(empty).from_pretrained(None, config=config, state_dict=tensors, dtype=dtype, **options)
    model.config.name_or_path = folder
    if stated:
        model.config.quantization_config = stated
    return model, info


def install(
    model: Any, packed: Mapping[str, Stored], devices: Mapping[str, torch.device], dtype: torch.dtype, native: bool
) -> None:
    """With `native`, weights on the CPU go straight into the form that Baton's kernels read."""
    arena, checked = Arena(), set()

    def in_dtype(weight: StoredWeight, device: torch.device) -> StoredWeight:
        weight = replace(weight, dtype=dtype)
        if native and device.type == "cpu" and weight.scheme not in checked:
            checked.add(weight.scheme)
            _check_kernel(weight)
        return weight

    def linear(old: Any, weight: StoredWeight, device: torch.device) -> Any:
        if native and device.type == "cpu":
            return PackedLinear(old, arena, in_dtype(weight, device))
        return QuantizedLinear(in_dtype(weight, device), getattr(old, "bias", None), device)

    holders = _holders(model, packed)
    if native and all(each.type == "cpu" for each in devices.values()):
        _pack_plain_head(model)
    for name, stored in packed.items():
        layers: dict[torch.device, Any] = {}  # a tied weight has one for each device
        for holder in holders[name]:
            owner, _, attribute = holder.rpartition(".")
            module, device = model.get_submodule(owner), devices[part_of(holder, devices)]
            if isinstance(stored, list):
                matrices = [in_dtype(each, device) for each in stored]
                is_native = native and device.type == "cpu"
                stack = PackedStack(matrices, arena) if is_native else QuantizedStack(matrices, device)
                experts.set_stack(module, attribute, stack)
                continue
            if device not in layers:
                layers[device] = linear(module, stored, device)
            if isinstance(module, nn.Embedding):  # it keeps its own forward pass, which may scale
                del module.weight
                module.table, module.weight = layers[device], layers[device].weight
            else:
                model.set_submodule(owner, layers[device])


def _pack_plain_head(model: Any) -> None:
    """Packing holds it twice for a moment, which must not come on top of all the rest."""
    if isinstance(head := model.get_output_embeddings(), nn.Linear) and not is_placeholder(head.weight):
        pack_linears(model, keep={each for each in model.modules() if each is not head})


def _holders(model: nn.Module, packed: Mapping[str, Stored]) -> dict[str, list[str]]:
    """All the names of each, with embeddings last, since a layer that is tied to one may have a bias."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).insert(0, name)
    # A checkpoint that has both of a tied pair means both, and transformers can't tell placeholders apart.
    return {
        name: [each for each in names[id(model.get_parameter(name))] if each == name or each not in packed]
        for name in packed
    }


def _check_kernel(weight: StoredWeight) -> None:
    """The start-up probe will find these weights packed already, so this is their only comparison with plain torch."""
    piece = replace(weight.read(0, min(weight.shape[0], 32)), dtype=weight.dtype)
    x = torch.randn(5, weight.shape[1], generator=torch.Generator().manual_seed(0))
    expected = x @ piece.values().T
    if (PackedMatrix(piece).multiply(x) - expected).norm() > ROUNDING * expected.norm():
        raise StartupError(f"Baton's kernel for {weight.scheme.bits}-bit weights is wrong on this CPU. Use --eager.")
