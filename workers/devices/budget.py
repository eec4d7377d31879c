"""How much of each device a worker may use."""

from dataclasses import dataclass, replace

from workers.common.settings import ModelSettings
from workers.devices.inventory import Device

GPU_SHARE = 0.9  # of what is free; the rest is for fragmentation and the driver's own growth
MIB = 2**20


def stated_limit(settings: ModelSettings, name: str, total: int) -> int | None:
    """What --max-memory says of one device. One amount for all leaves alone the RAM that a GPU worker offloads to."""
    limit = settings.max_memory
    if isinstance(limit, dict):
        limit = limit.get(name)
    elif name == "cpu" and settings.devices != "auto" and "cpu" not in settings.devices:
        limit = None
    return int(limit * total) if isinstance(limit, float) else limit


def budget(device: Device, settings: ModelSettings, allotted: int | None = None) -> int:
    """The bytes of a device that a worker may use. `allotted` is its part of one that others use too."""
    limits = [limit for limit in (stated_limit(settings, device.name, device.total), allotted) if limit is not None]
    return min(device.free, *limits) if limits else int(device.free * (1 if device.kind == "cpu" else GPU_SHARE))


@dataclass(frozen=True)
class Claim:
    """What one worker asks of a device that it shares, in bytes."""

    need: int  # with less, it can't start
    most: int | None = None  # beyond this, it can't or mayn't use more
    wish: int = 0  # what more it takes to run well: a full context, a faster type, nothing offloaded

    def capped(self, size: int) -> int:
        return size if self.most is None else min(size, self.most)

    @property
    def wanted(self) -> int:
        return self.capped(self.need + self.wish)


def share(memory: int, claims: list[Claim]) -> list[int]:
    """Divide a device's memory: each gets what it needs, then what it wishes for, then an equal part of the rest.

    Where memory runs out, all fall short alike. So one model's KV never takes the room for another's weights.
    """
    parts = [0] * len(claims)
    for goals in ([each.capped(each.need) for each in claims], [each.wanted for each in claims]):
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


def share_in_turns(memory: int, residents: list[Claim], sleepers: list[Claim]) -> tuple[list[int], int]:
    """As `share`, where some workers sleep. Returns the residents' parts and then theirs, and the pool that they share.

    If not all fit, the pool holds at least the largest sleeper, and then all that the residents can do without. The
    sleepers' parts grow to fill it, but only so far that those who could be awake together still can.
    """
    if not sleepers or sum(each.wanted for each in residents + sleepers) <= memory:
        parts = share(memory, residents + sleepers)
        return parts, sum(parts[len(residents) :])
    need = max(each.capped(each.need) for each in sleepers)
    largest = Claim(need, wish=max(each.wanted for each in sleepers) - need)
    *parts, pool = share(memory, [*(replace(each, most=each.wanted) for each in residents), largest])
    room = pool // MIB
    wants = [min(room, -(-each.wanted // MIB)) for each in sleepers]
    sums = 1  # bit n is set if some of them come to n MiB together
    for want in wants:
        sums = (sums | sums << want) & ((2 << room) - 1)
    fullest = max(1, sums.bit_length() - 1)
    return parts + [each.capped(want * pool // fullest) for each, want in zip(sleepers, wants, strict=True)], pool
