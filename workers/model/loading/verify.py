"""Checks where a loaded model's tensors really are, and reports that rather than the plan."""

from collections.abc import Mapping
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from workers.common.errors import StartupError
from workers.common.units import format_size
from workers.devices.placement import Placement, summarise
from workers.model.backends.cpu.linear import packed_bytes
from workers.model.loading.quantize import is_quantized, stored_bytes
from workers.model.loading.skeleton import tensors_of
from workers.protocol.deployment import Share

MOSTLY = 0.9


def torch_device(name: str) -> torch.device:
    """As tensors report it."""
    return torch.device("mps:0" if name == "mps" else name)


def runs_on(module: nn.Module) -> torch.device:
    """An offloaded module's weights are on the meta device, and its hook knows where they are brought."""
    for each in module.modules():
        if (device := getattr(getattr(each, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.empty(0, device=device).device
    weight: Any = next(module.parameters(), getattr(module, "weight", None))  # a packed layer has no parameter
    return torch.device(weight.device)


def part_of(name: str, parts: Mapping[str, Any]) -> str:
    """The part that a tensor belongs to. One that a quantiser added to the model itself goes with the first."""
    while name and name not in parts:
        name = name.rpartition(".")[0]
    return name or next(iter(parts))


def verify(model: nn.Module, placement: Placement, labels: Mapping[str, str]) -> list[Share]:
    """`labels` has the user's name for each device."""
    places = placement.places
    held: dict[str, dict[int, Tensor]] = {place: {} for place in places.values()}
    for name, tensor in tensors_of(model).items():
        place = places[part_of(name, places)]
        if "disk" in held and place in ("cpu", "disk") and not isinstance(tensor, nn.Parameter):
            right = not tensor.is_meta  # accelerate keeps buffers where their module runs
        elif tensor.is_meta:
            right = place in ("cpu", "disk") and _is_fetched(model, name)
        else:
            right = place != "disk" and tensor.device == torch_device(place)
        if not right:
            raise StartupError(
                f"{name} was loaded on {tensor.device} instead of {labels.get(place, place)}. "
                "This model can't be placed that way: change --devices or --device-map."
            )
        held[place][id(tensor)] = tensor
    return [
        Share(
            device=labels.get(place, place),
            modules=summarise(name for name in places if places[name] == place) if len(held) > 1 else "all",
            weight_bytes=sum(map(stored_bytes, tensors.values())) + (packed_bytes(model) if place == "cpu" else 0),
            used_bytes=None if place == "disk" else _used(torch_device(place)),
            budget_bytes=None if place == "disk" else placement.uses[place].budget,
        )
        for place, tensors in held.items()
    ]


def unquantized_warning(model: Any) -> list[str]:
    """Embeddings are only looked up, so it is the other matrices that count."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = {name: each for name, each in model.named_parameters() if each.ndim > 1 and id(each) not in tables}
    left = {name: each for name, each in matrices.items() if not is_quantized(each)}
    if sum(each.numel() for each in left.values()) <= (1 - MOSTLY) * sum(each.numel() for each in matrices.values()):
        return []
    size = format_size(sum(map(stored_bytes, left.values())))
    largest = max(left, key=lambda name: left[name].numel())
    return [f"--quantize left {size} of weights as they were, such as {largest}: it knows no such layer."]


def _is_fetched(model: nn.Module, name: str) -> bool:
    while name:
        name = name.rpartition(".")[0]
        if getattr(getattr(model.get_submodule(name), "_hf_hook", None), "offload", False):
            return True
    return False


def _used(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    return torch.mps.driver_allocated_memory() if device.type == "mps" else torch.accelerator.memory_reserved(device)
