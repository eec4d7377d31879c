"""Decides where each part of a model goes. These are pure functions of the parts' sizes and the devices' budgets."""

import difflib
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from workers.devices.shape import Part, Shape, summarise, weight_bytes, within
from workers.protocol.errors import StartupError

UNLIMITED = 2**62


@dataclass(frozen=True)
class Use:
    """One device's memory, in bytes."""

    budget: int
    weights: int
    working: int
    token_bytes: int

    @property
    def room(self) -> int:
        """What is left for the KV cache."""
        return self.budget - self.weights - self.working


@dataclass(frozen=True)
class Placement:
    places: dict[str, str]  # each part's device, or `disk`
    stages: dict[str, int]  # for each part that was not pinned, its device's position among the worker's
    uses: dict[str, Use]
    offloaded: list[str]  # the parts that are on none of the worker's own devices
    warnings: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        """How many tokens of KV fit, which is negative if the weights don't."""
        if any(use.room < 0 for use in self.uses.values()):
            return -1
        return min((use.room // use.token_bytes for use in self.uses.values() if use.token_bytes), default=UNLIMITED)


def place(
    shape: Shape, devices: list[str], budgets: Mapping[str, int], device_map: Mapping[str, str] | str | None = None
) -> Placement:
    """`budgets` covers `devices` and the CPU. Nothing leaves `devices` unless `device_map` says so."""
    if not isinstance(device_map, str):
        return _arrange(shape, devices, budgets, _pins(shape, device_map or {}))
    layers = [part.name for part in shape.parts if part.layer]
    best = _arrange(shape, devices, budgets, {})
    for refuge in ["disk"] if "cpu" in devices else ["cpu", "disk"]:
        if best.tokens < shape.tokens:
            best = _spill(shape, devices, budgets, layers, refuge)
    return best


def group(gpus: list[str], fits: Callable[[list[str]], bool]) -> list[list[str]]:
    """As many workers as the GPUs allow, which come largest first. If no group fits, one worker gets them all."""
    groups = [[gpu] for gpu in gpus if fits([gpu])]
    pending: list[str] = []
    for gpu in [gpu for gpu in gpus if [gpu] not in groups]:
        pending.append(gpu)
        if len(pending) > 1 and fits(pending):
            groups.append(pending)
            pending = []
    for at, gpu in enumerate(pending if groups else []):  # too few for a worker of their own, they add to others' KV
        joined = groups[-1 - at % len(groups)]
        if fits([*joined, gpu]):
            joined.append(gpu)
    return groups or [gpus]


def _spill(shape: Shape, devices: list[str], budgets: Mapping[str, int], layers: list[str], refuge: str) -> Placement:
    """Move out as few of the last layers as leaves the worker's own devices room for their KV."""

    def moving(count: int) -> Placement:
        return _arrange(shape, devices, budgets, dict.fromkeys(layers[len(layers) - count :], refuge))

    def enough(count: int) -> bool:
        own = [use for name, use in moving(count).uses.items() if name in devices]
        return all(use.room >= shape.tokens * use.token_bytes for use in own)

    return moving(bisect_left(range(len(layers)), True, key=enough))


def _pins(shape: Shape, device_map: Mapping[str, str]) -> dict[str, str]:
    """The place of each part that the map covers. The longest key wins."""
    names = [part.name for part in shape.parts]
    pins: dict[str, str] = {}
    for key in sorted(device_map, key=len):
        covered = [name for name in names if within(name, key)]
        if not covered:
            if whole := next((name for name in names if within(key, name)), None):
                raise StartupError(f"--device-map: {key!r} is inside {whole}, which can't be split. Place all of it.")
            guess = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(key, names, 1))
            raise StartupError(f"--device-map: the model has no module {key!r}.{guess} It has: {summarise(names)}.")
        pins |= dict.fromkeys(covered, device_map[key])
    resident = {part.name for part in shape.parts if not part.learnt}
    return {name: place for name, place in pins.items() if place != "disk" or name not in resident}


def _arrange(shape: Shape, devices: list[str], budgets: Mapping[str, int], pins: dict[str, str]) -> Placement:
    rooms = [
        budgets[device] - shape.working - weight_bytes(part for part in shape.parts if pins.get(part.name) == device)
        for device in devices
    ]
    rooms[-1] -= shape.sampling
    stages = _split([part for part in shape.parts if part.name not in pins], rooms)
    places = {part.name: pins.get(part.name) or devices[stages[part.name]] for part in shape.parts}

    warnings = []
    for part in shape.parts:  # a tensor can be copied to two devices, but can't be both in memory and out of it
        twins = [each.name for each in shape.parts if set(each.tied) & set(part.tied) and places[each.name] != "disk"]
        if twins and places[part.name] == "disk":
            places[part.name] = places[twins[0]]
            warnings.append(f"{part.name} is not on disk, since it shares its weights with {twins[0]}.")

    # With anything on disk, accelerate brings all that is offloaded to one device, a module at a time.
    main = next((device for device in devices if device in places.values()), "cpu")
    fetched = ("cpu", "disk") if "disk" in places.values() else ()
    uses = {}
    for device in dict.fromkeys(each for each in (*devices, *places.values(), main) if each != "disk"):
        held = [part for part in shape.parts if places[part.name] == device]
        run = [part for part in shape.parts if (main if places[part.name] in fetched else places[part.name]) == device]
        visitor = max((weight_bytes([part]) for part in run if places[part.name] != device), default=0)
        working = visitor + shape.working * bool(run) + shape.sampling * (shape.parts[-1] in run)
        uses[device] = Use(budgets[device], weight_bytes(held), working, sum(part.token_bytes for part in run))
    offloaded = [part.name for part in shape.parts if places[part.name] not in devices and part.learnt]
    return Placement(places, stages, uses, offloaded, tuple(warnings))


def _split(parts: list[Part], rooms: list[int]) -> dict[str, int]:
    """Cut the parts into one run for each device, between layers, so that the fullest holds the most tokens of KV."""
    cuts = [0, *[at + 1 for at, part in enumerate(parts) if part.layer][:-1], len(parts)]
    last = len(cuts) - 1
    rooms = rooms[:last]  # a device for which there is no layer stays empty

    @cache
    def cost(start: int, stop: int) -> tuple[int, int]:
        run = parts[cuts[start] : cuts[stop]]
        return weight_bytes(run), sum(part.token_bytes for part in run) or stop - start

    @cache
    def best(stage: int, start: int) -> tuple[float, tuple[int, ...]]:
        """The tokens that fit, and where each run stops, for the devices from `stage` on."""
        later = len(rooms) - stage - 1
        options = []
        for stop in range(start + 1, last - later + 1) if later else [last]:
            weights, token_bytes = cost(start, stop)
            tokens, stops = best(stage + 1, stop) if later else (UNLIMITED, ())
            options.append((min(tokens, (rooms[stage] - weights) / token_bytes), (stop, *stops)))
        return max(options)

    stops = [cuts[stop] for stop in best(0, 0)[1]]
    return {part.name: bisect_left(stops, at + 1) for at, part in enumerate(parts)}
