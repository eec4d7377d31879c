"""Where each part of a model goes, as pure functions of the parts' sizes and the devices' budgets."""

import difflib
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import cache

from workers.common.errors import StartupError
from workers.common.units import format_size

UNLIMITED = 2**62


@dataclass(frozen=True)
class ModelPart:
    """A module that is never split: a layer, the embeddings, the output head."""

    name: str
    size: int  # bytes of weights that are its alone
    layer: bool = False
    token_bytes: int = 0  # KV for one token
    tied: tuple[tuple[str, int], ...] = ()  # the name and size of each tensor that it shares with other parts
    learnt: bool = True  # False if it has no parameters, and so nothing that could stay on disk


@dataclass(frozen=True)
class ModelShape:
    """A model as placement sees it: its parts, and the memory that it needs besides them."""

    parts: tuple[ModelPart, ...]  # in the order that they run
    working: int = 0  # kept free on each device that computes, for activations and the libraries
    sampling: int = 0  # and on the last part's device, for logits
    tokens: int = 0  # the KV that it takes to call this model well served
    guesser: ModelPart | None = None  # a draft model or a multi-token head, which goes with the first part


@dataclass(frozen=True)
class MemoryUse:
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
    """Where each of a model's parts is, and what that leaves of each device."""

    places: dict[str, str]  # each part's device, or `disk`
    stages: dict[str, int]  # for each part that was not pinned, its device's position among the worker's
    uses: dict[str, MemoryUse]
    offloaded: list[str]  # the parts that are on none of the worker's own devices
    warnings: tuple[str, ...] = ()
    ranks: tuple["Placement", ...] = ()  # with --split tensor, each rank's own

    @property
    def tokens(self) -> int:
        """How many tokens of KV fit, which is negative if the weights don't."""
        if self.ranks:
            return min(rank.tokens for rank in self.ranks)
        if any(use.room < 0 for use in self.uses.values()):
            return -1
        return min((use.room // use.token_bytes for use in self.uses.values() if use.token_bytes), default=UNLIMITED)


def place(
    shape: ModelShape, devices: list[str], budgets: Mapping[str, int], device_map: Mapping[str, str] | str | None = None
) -> Placement:
    """Spread a model over `devices`, and beyond them only if `device_map` says so. `budgets` covers the CPU too."""
    if not isinstance(device_map, str):
        return _arrange(shape, devices, budgets, _pins(shape, device_map or {}))
    layers = [part.name for part in shape.parts if part.layer]
    best = _arrange(shape, devices, budgets, {})
    for refuge in ["disk"] if "cpu" in devices else ["cpu", "disk"]:
        if best.tokens < shape.tokens:
            best = _spill(shape, devices, budgets, layers, refuge)
    return best


def place_ranks(shapes: list[ModelShape], devices: list[str], budgets: Mapping[str, int]) -> Placement:
    """One rank's share on each device. Ranks on the CPU divide its budget."""
    ranks = [
        _arrange(shape, [device], {device: budgets[device] // devices.count(device)}, {})
        for shape, device in zip(shapes, devices, strict=True)
    ]
    uses = {}
    for device in devices:
        own = [astuple(rank.uses[device]) for rank in ranks if device in rank.uses]
        uses[device] = MemoryUse(*map(sum, zip(*own, strict=True)))
    return replace(ranks[0], uses=uses, ranks=tuple(ranks))


def _spill(
    shape: ModelShape, devices: list[str], budgets: Mapping[str, int], layers: list[str], refuge: str
) -> Placement:
    """Move out as few of the last layers as leaves the worker's own devices room for their KV."""

    def moving(count: int) -> Placement:
        return _arrange(shape, devices, budgets, dict.fromkeys(layers[len(layers) - count :], refuge))

    def enough(count: int) -> bool:
        own = [use for name, use in moving(count).uses.items() if name in devices]
        return all(use.room >= shape.tokens * use.token_bytes for use in own)

    return moving(bisect_left(range(len(layers)), True, key=enough))


def _pins(shape: ModelShape, device_map: Mapping[str, str]) -> dict[str, str]:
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


def _arrange(shape: ModelShape, devices: list[str], budgets: Mapping[str, int], pins: dict[str, str]) -> Placement:
    if guesser := shape.guesser:
        first, *rest = shape.parts
        first = replace(first, size=first.size + guesser.size, token_bytes=first.token_bytes + guesser.token_bytes)
        shape = replace(shape, parts=(first, *rest))
    rooms = [
        budgets[device] - shape.working - weight_bytes(part for part in shape.parts if pins.get(part.name) == device)
        for device in devices
    ]
    rooms[-1] -= shape.sampling
    stages = _split([part for part in shape.parts if part.name not in pins], rooms)
    places = {part.name: pins.get(part.name) or devices[stages[part.name]] for part in shape.parts}

    warnings = []
    for part in shape.parts:  # a tensor can be copied to two devices, but can't be both in memory and out of it
        sharers = [each.name for each in shape.parts if set(each.tied) & set(part.tied) and places[each.name] != "disk"]
        if sharers and places[part.name] == "disk":
            places[part.name] = places[sharers[0]]
            warnings.append(f"{part.name} is not on disk, since it shares its weights with {sharers[0]}.")

    # With anything on disk, accelerate brings all that is offloaded to one device, a module at a time.
    main = next((device for device in devices if device in places.values()), "cpu")
    fetched = ("cpu", "disk") if "disk" in places.values() else ()
    uses = {}
    for device in dict.fromkeys(each for each in (*devices, *places.values(), main) if each != "disk"):
        held = [part for part in shape.parts if places[part.name] == device]
        run = [part for part in shape.parts if (main if places[part.name] in fetched else places[part.name]) == device]
        visitor = max((weight_bytes([part]) for part in run if places[part.name] != device), default=0)
        working = visitor + shape.working * bool(run) + shape.sampling * (shape.parts[-1] in run)
        uses[device] = MemoryUse(budgets[device], weight_bytes(held), working, sum(part.token_bytes for part in run))
    offloaded = [part.name for part in shape.parts if places[part.name] not in devices and part.learnt]
    return Placement(places, stages, uses, offloaded, tuple(warnings))


def _split(parts: list[ModelPart], rooms: list[int]) -> dict[str, int]:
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


def weight_bytes(parts: Iterable[ModelPart]) -> int:
    """The size of these parts on one device, where a tied tensor is held once."""
    parts = list(parts)
    return sum(part.size for part in parts) + sum(dict(each for part in parts for each in part.tied).values())


def within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(module + ".")


def summarise(names: Iterable[str]) -> str:
    """Modules' names in short: `model.layers.0`, `model.layers.1` and `lm_head` are `model.layers.0-1, lm_head`."""
    runs: list[list[str]] = []
    for name in names:
        parent, _, index = name.rpartition(".")
        if index.isdigit() and runs and runs[-1][-1] == f"{parent}.{int(index) - 1}":
            runs[-1].append(name)
        else:
            runs.append([name])
    return ", ".join(run[0] + (f"-{run[-1].rpartition('.')[2]}" if len(run) > 1 else "") for run in runs)


def shortage(model: str, placement: Placement, labels: Mapping[str, str]) -> str:
    """The message for a model whose weights don't fit."""
    uses = [each for rank in placement.ranks or [placement] for each in rank.uses.items()]
    name, use = min(uses, key=lambda each: each[1].room)
    fixes = "--quantize int8 or int4, a smaller model, or --device-map auto to offload"
    if placement.ranks:
        fixes = "--quantize int8 or int4, or a smaller model"
    if name != "cpu":
        fixes = f"more GPUs (--devices cuda:0+cuda:1), {fixes}"
    return (
        f"Not enough memory on {labels.get(name, name)}: {model} needs {format_size(use.weights)} there for weights "
        f"and {format_size(use.working)} to work in, and {format_size(use.budget)} is available. "
        f"Free some or raise --max-memory, or use {fixes}."
    )


def offload_warning(placement: Placement) -> list[str]:
    """The warnings for what is offloaded. They are loud, because an offloaded model looks like a broken GPU."""
    costs = {"cpu": "Every token waits for the CPU", "disk": "They are read again for every token"}
    return [
        f"OFFLOADED TO {place.upper()}: {summarise(names)}. {cost}, so answers can be many times slower."
        for place, cost in costs.items()
        if (names := [name for name in placement.offloaded if placement.places[name] == place])
    ]
