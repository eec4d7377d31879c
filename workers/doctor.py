"""`baton doctor`: what this machine has, and where a model would go. It reads no weights."""

import importlib.metadata
import os
import platform
from collections.abc import Callable

import torch

from workers.devices import drivers, host, inventory, visibility
from workers.devices.placement import UNLIMITED
from workers.devices.report import offload_warning, shortage
from workers.devices.shape import summarise, weight_bytes
from workers.plan import plan
from workers.protocol.settings import Launch, ModelSettings
from workers.protocol.units import format_size

Say = Callable[[str], None]


def examine(models: list[ModelSettings], say: Say) -> bool:
    """Returns whether every model fits."""
    _machine(say)
    return all([_worker(launch, say) for launch in plan(models, alone=True, weights=False)])  # noqa: C419


def _machine(say: Say) -> None:
    backend, names, cards = inventory.backend(), inventory.gpu_names(), drivers.find_cards()
    version = torch.version.hip or torch.version.cuda or getattr(torch.version, "xpu", None)
    say(f"System: {platform.platform()}, Python {platform.python_version()}")
    say(f"transformers: {importlib.metadata.version('transformers')}")
    say(f"torch: {torch.__version__}, a {backend.upper()}{f' {version}' if version else ''} build")
    for card in cards:
        say(f"{drivers.MAKERS[card.backend]} driver: {card.driver or 'not found'}")
    if not cards:
        say("GPU driver: none found")
    for name in visibility.VARIABLES:
        if name in os.environ:
            say(f"{name}={os.environ[name]}")

    say("\nDevices")
    for device in map(inventory.describe, [*names, "cpu"]):
        if device.problem:
            say(f"  {device.name}: WARNING: torch sees it but can't use it: {device.problem}")
            say("    If it is not full or busy, install a build of torch that supports it, or update the driver.")
            continue
        facts = [device.product, f"{format_size(device.free)} free of {format_size(device.total)}"]
        if device.kind == "cpu":
            facts.append(f"{min(len(host.cores()), host.cpu_quota() or UNLIMITED)} cores")
        say(f"  {device.name}: {', '.join(facts)}, {'native' if device.bfloat16 else 'no native'} bfloat16")
    for warning in drivers.unusable(cards, backend, bool(names)):
        say(f"  WARNING: {warning}")


def _worker(launch: Launch, say: Say) -> bool:
    from workers.model.loading import prepare  # takes seconds

    settings = launch.settings
    skeleton, dtype, placement = prepare(launch)
    shape = skeleton.shape(dtype, launch.label.partition("+")[0].partition(":")[0])
    needed = shape.tokens if settings.max_context or settings.kv_memory else 1  # without these, the context shrinks
    fits = placement.tokens >= needed
    form = f"{settings.quantize} with {dtype}" if settings.quantize else dtype
    say(f"\n{settings.served_name} {'fits' if fits else 'does not fit'} on {launch.label}, in {form}")
    for place in dict.fromkeys(placement.places.values()):
        parts = [part for part in shape.parts if placement.places[part.name] == place]
        say(f"  {place}: {format_size(weight_bytes(parts))} of weights: {summarise(part.name for part in parts)}")
        if use := placement.uses.get(place):
            left = f"{format_size(max(0, use.room))} left"
            say(f"    of {format_size(use.budget)}, {format_size(use.working)} is kept to work in, with {left}")
    if placement.tokens < 0:
        say(f"  {shortage(settings.model, placement, launch.labels)}")
    elif placement.tokens < UNLIMITED:
        taken = "; on a CPU, --kv-memory says how much of it to take" if "cpu" in launch.label else ""
        say(f"  KV cache: room for {placement.tokens:,} tokens{taken}")
        if not fits:
            say(f"  It needs {needed:,}. Lower --max-context or --kv-memory, or raise --max-memory.")
    for warning in (*launch.warnings, *placement.warnings, *offload_warning(placement)):
        say(f"  WARNING: {warning}")
    return fits
