"""Puts a placement into words, for start-up and for `baton doctor`."""

from collections.abc import Mapping

from workers.devices.placement import Placement
from workers.devices.shape import summarise
from workers.protocol.units import format_size


def shortage(model: str, placement: Placement, labels: Mapping[str, str]) -> str:
    name, use = min(placement.uses.items(), key=lambda each: each[1].room)
    fixes = "--quantize int8 or int4, a smaller model, or --device-map auto to offload"
    if name != "cpu":
        fixes = f"more GPUs (--devices cuda:0+cuda:1), {fixes}"
    return (
        f"Not enough memory on {labels.get(name, name)}: {model} needs {format_size(use.weights)} there for weights "
        f"and {format_size(use.working)} to work in, and {format_size(use.budget)} is available. "
        f"Free some or raise --max-memory, or use {fixes}."
    )


def offload_warning(placement: Placement) -> list[str]:
    """Loud, because an offloaded model looks like a broken GPU."""
    costs = {"cpu": "Every token waits for the CPU", "disk": "They are read again for every token"}
    return [
        f"OFFLOADED TO {place.upper()}: {summarise(names)}. {cost}, so answers can be many times slower."
        for place, cost in costs.items()
        if (names := [name for name in placement.offloaded if placement.places[name] == place])
    ]
