"""How much of each device a worker may use."""

from dataclasses import dataclass

from workers.devices.inventory import Device
from workers.protocol.settings import ModelSettings

GPU_SHARE = 0.9  # of what is free; the rest is for fragmentation and the driver's own growth


def stated_limit(settings: ModelSettings, name: str, total: int) -> int | None:
    """What --max-memory says of one device. One amount for all leaves alone the RAM that a GPU worker offloads to."""
    limit = settings.max_memory
    if isinstance(limit, dict):
        limit = limit.get(name)
    elif name == "cpu" and settings.devices != "auto" and "cpu" not in settings.devices:
        limit = None
    return int(limit * total) if isinstance(limit, float) else limit


def budget(device: Device, settings: ModelSettings, allotted: int | None = None) -> int:
    """`allotted` is this worker's part of a device that others use too."""
    limits = [limit for limit in (stated_limit(settings, device.name, device.total), allotted) if limit is not None]
    return min(device.free, *limits) if limits else int(device.free * (1 if device.kind == "cpu" else GPU_SHARE))


@dataclass(frozen=True)
class Claim:
    need: int  # with less, it can't start
    most: int | None = None  # beyond this, it can't or mayn't use more
    wish: int = 0  # what more it takes to run well: a full context, a faster type, nothing offloaded

    def capped(self, size: int) -> int:
        return size if self.most is None else min(size, self.most)


def share(memory: int, claims: list[Claim]) -> list[int]:
    """Each gets what it needs, then what it wishes for, then an equal part of the rest.

    Where memory runs out, all fall short alike. So one model's KV never takes the room for another's weights.
    """
    parts = [0] * len(claims)
    for goals in ([each.capped(each.need) for each in claims], [each.capped(each.need + each.wish) for each in claims]):
        if sum(goals) > memory:
            spare, asked = memory - sum(parts), sum(goals) - sum(parts)
            return [part + (goal - part) * spare // asked for part, goal in zip(parts, goals, strict=True)]
        parts = goals
    spare = memory - sum(parts)
    wants = [spare if claim.most is None else claim.most - part for claim, part in zip(claims, parts, strict=True)]
    for served, index in enumerate(sorted(range(len(claims)), key=wants.__getitem__)):
        extra = min(wants[index], spare // (len(claims) - served))
        parts[index] += extra
        spare -= extra
    return parts
