"""`baton doctor`: what this machine has, and where a model would go. It reads no weights."""

import importlib.metadata
import os
import platform
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from workers.devices import drivers, host, inventory, visibility
from workers.devices.machine import Machine
from workers.devices.placement import UNLIMITED, Placement
from workers.devices.report import offload_warning, shortage
from workers.devices.shape import summarise, weight_bytes
from workers.plan import plan
from workers.protocol.errors import StartupError
from workers.protocol.launch import Launch
from workers.protocol.settings import ModelSettings
from workers.protocol.units import format_size

if TYPE_CHECKING:
    from workers.model.loading.skeleton import Skeleton

Say = Callable[[str], None]


def examine(models: list[ModelSettings], say: Say) -> bool:
    """Returns whether every model fits."""
    _machine(say)
    return all([_worker(launch, say) for launch in plan(models, alone=True, weights=False)])  # noqa: C419


def _machine(say: Say) -> None:
    machine, backend = Machine(), inventory.backend()
    version = torch.version.hip or torch.version.cuda or getattr(torch.version, "xpu", None)
    say(f"System: {platform.platform()}, Python {platform.python_version()}")
    say(f"transformers: {importlib.metadata.version('transformers')}")
    say(f"torch: {torch.__version__}, a {backend.upper()}{f' {version}' if version else ''} build")
    for card in machine.cards:
        say(f"{drivers.MAKERS[card.backend]} driver: {card.driver or 'not found'}")
    if not machine.cards:
        say("GPU driver: none found")
    for name in visibility.VARIABLES:
        if name in os.environ:
            say(f"{name}={os.environ[name]}")

    say("\nDevices")
    for device in map(machine.describe, [*machine.gpus, "cpu"]):
        if device.problem:
            say(f"  {device.name}: WARNING: torch sees it but can't use it: {device.problem}")
            say("    If it is not full or busy, install a build of torch that supports it, or update the driver.")
            continue
        facts = [device.product, f"{format_size(device.free)} free of {format_size(device.total)}"]
        if device.kind == "cpu":
            facts.append(f"{host.usable_cores()} cores")
        say(f"  {device.name}: {', '.join(facts)}, {'native' if device.bfloat16 else 'no native'} bfloat16")
    for warning in machine.warnings:
        say(f"  WARNING: {warning}")


def _worker(launch: Launch, say: Say) -> bool:
    from workers.model.loading import prepare  # takes seconds

    settings = launch.settings
    skeleton, dtype, placement = prepare(launch)
    if skeleton.task == "generate" and not _is_paged(skeleton):
        placement = _padded(placement)
    shape = skeleton.shape(dtype, launch.label.partition("+")[0].partition(":")[0])
    refusal = shortage(settings.model, placement, launch.labels) if placement.tokens < 0 else None
    warnings = [*launch.warnings, *placement.warnings, *offload_warning(placement)]
    try:
        warnings += () if refusal else _check_context(skeleton, placement)
    except StartupError as error:
        refusal = str(error)
    fits = refusal is None
    form = f"{settings.quantize} with {dtype}" if settings.quantize else dtype
    say(f"\n{settings.served_name} {'fits' if fits else 'does not fit'} on {launch.label}, in {form}")
    for place in dict.fromkeys(placement.places.values()):
        parts = [part for part in shape.parts if placement.places[part.name] == place]
        say(f"  {place}: {format_size(weight_bytes(parts))} of weights: {summarise(part.name for part in parts)}")
        if use := placement.uses.get(place):
            left = f"{format_size(max(0, use.room))} left"
            say(f"    of {format_size(use.budget)}, {format_size(use.working)} is kept to work in, with {left}")
    if 0 <= placement.tokens < UNLIMITED:
        taken = "; on a CPU, --kv-memory says how much of it to take" if "cpu" in launch.label else ""
        say(f"  KV cache: room for {placement.tokens:,} tokens{taken}")
    if refusal:
        say(f"  {refusal}")
    for warning in warnings:
        say(f"  WARNING: {warning}")
    return fits


def _is_paged(skeleton: "Skeleton") -> bool:
    """As far as the config tells. Start-up's probe may still find that it can't be."""
    from workers.model import capacity, traits

    config, settings = skeleton.config, skeleton.settings
    if settings.runner == "per-sequence" or (settings.runner == "auto" and skeleton.model.is_remote_code()):
        return False
    return not traits.paged_obstacle(config, capacity.context_limit(config, settings))


def _padded(placement: Placement) -> Placement:
    """The per-sequence runner sets room aside to pad each cache to the longest in its batch."""
    from workers.model.per_sequence.runner import MAX_PADDED

    uses = {name: replace(use, token_bytes=MAX_PADDED * use.token_bytes) for name, use in placement.uses.items()}
    return replace(placement, uses=uses)


def _check_context(skeleton: "Skeleton", placement: Placement) -> tuple[str, ...]:
    """Start-up's own checks, on the planned sizes. It raises what that would, and returns its warnings."""
    from workers.model import capacity, traits
    from workers.model.encoders.build import position_limit

    config, settings = skeleton.config, skeleton.settings
    if skeleton.task != "generate":
        position_limit(skeleton.model, settings)
        return ()
    context = capacity.context_limit(config, settings)
    uses = {torch.device(name): use for name, use in placement.uses.items() if use.token_bytes}
    if not uses:
        return ()
    room = {device: use.room for device, use in uses.items()}
    token_bytes = {device: use.token_bytes for device, use in uses.items()}
    window = traits.shared_window(config) if _is_paged(skeleton) else None
    return capacity.size_cache(settings, context, room, token_bytes, window).warnings
