"""Whether a planned worker would start, judged by start-up's own checks from the model's config alone."""

from dataclasses import dataclass, replace

import torch

from workers.common.errors import StartupError
from workers.devices.placement import ModelShape, Placement, offload_warning, shortage
from workers.model import cache, capacity, traits
from workers.model.loading import prepare
from workers.model.loading.skeleton import Skeleton
from workers.model.runners.encoder.build import position_limit
from workers.model.runners.per_sequence.runner import MAX_PADDED
from workers.protocol.launch import Launch


@dataclass(frozen=True)
class Estimate:
    """What a worker's start-up is expected to find."""

    dtype: str
    shape: ModelShape
    placement: Placement
    refusal: str | None  # why it would not start
    warnings: list[str]
    split_obstacle: str | None  # why --split tensor can't be used on these devices


def estimate(launch: Launch) -> Estimate:
    skeleton, dtype, placement = prepare(launch)
    if skeleton.task == "generate" and skeleton.paged_obstacle():
        placement = _padded(placement)
    shape = skeleton.shape(dtype, launch.label.partition("+")[0].partition(":")[0])
    refusal = shortage(launch.settings.model, placement, launch.labels) if placement.tokens < 0 else None
    warnings = [*launch.warnings, *skeleton.warnings, *placement.warnings, *offload_warning(placement)]
    try:
        warnings += () if refusal else _check_context(skeleton, shape, placement)
    except StartupError as error:
        refusal = str(error)
    obstacle = skeleton.split_obstacle(size) if (size := len(launch.label.split("+"))) > 1 else None
    return Estimate(dtype, shape, placement, refusal, warnings, obstacle)


def _padded(placement: Placement) -> Placement:
    """The placement under the per-sequence runner, which keeps room to pad each cache to its batch's longest."""
    uses = {name: replace(use, token_bytes=MAX_PADDED * use.token_bytes) for name, use in placement.uses.items()}
    return replace(placement, uses=uses)


def _check_context(skeleton: Skeleton, shape: ModelShape, placement: Placement) -> tuple[str, ...]:
    """Size the cache as start-up does, on the planned sizes: raise what that would, and return its warnings."""
    config, settings = skeleton.config, skeleton.settings
    if skeleton.task != "generate":
        position_limit(skeleton.model, settings)
        return ()
    context = capacity.context_limit(config, settings)
    uses = {torch.device(name): use for name, use in placement.uses.items() if use.token_bytes}
    if placement.ranks:  # by number, since those on the CPU have one name
        own = [each for rank in placement.ranks for each in rank.uses.items()]
        uses = {torch.device(torch.device(name).type, rank): use for rank, (name, use) in enumerate(own)}
    if not uses:
        return ()
    room = {device: use.room for device, use in uses.items()}
    token_bytes = {device: use.token_bytes for device, use in uses.items()}
    layers = cache.stored_as(traits.stated_caches(config), settings.kv_dtype)
    if not (skeleton.paged_obstacle() or placement.ranks) and (window := cache.partial_window(layers)):
        share = sum(each.token_bytes for each in layers if each.window) / sum(each.token_bytes for each in layers)
        served = dict(token_bytes)
        if shape.guesser and (settings.draft or len(served) == 1):  # whose pages are all in the full pool
            served[next(iter(served))] -= shape.guesser.token_bytes
        windowed = {device: round(size * share) for device, size in served.items()}
        sees = skeleton.blind_reason is None
        return capacity.size_windowed(settings, context, room, token_bytes, windowed, window, sees).warnings
    window = None if skeleton.paged_obstacle() else traits.shared_window(config)
    return capacity.size_cache(settings, context, room, token_bytes, window).warnings
