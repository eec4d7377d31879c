"""How many tokens of KV a worker gets, and so how long a context it can promise."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.common.units import format_size
from workers.engine.kv_cache import PAGE_SIZE
from workers.model import traits

CPU_KV_BYTES = 4 * 2**30  # a GPU is ours to fill, but RAM is shared with the rest of the machine
TOWER_BYTES = 2**30  # left free for a vision tower's activations; an image that needs more fails alone
LONGEST_IMAGE = 2048  # tokens that a step must read together
UNSTATED_CONTEXT = 4096
TYPICAL_CONTEXT = 1024  # for dividing memory between states of fixed size and KV
STATES_A_SEAT = 3  # a hybrid's: the sequence's own, and snapshots of its prompt's end and of its answer's
FEW_SEATS = 4  # a default batch that is smaller gets a warning
LIMIT_NAMES = (
    "max_position_embeddings",
    "max_decoder_position_embeddings",
    "max_target_positions",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
)


@dataclass(frozen=True)
class Capacity:
    """The size of a worker's cache, and the limits that follow from it."""

    pages: int
    kv_bytes: int
    max_context: int
    max_batch: int
    step_tokens: int
    warnings: tuple[str, ...]
    snapshots: int = 0  # of a hybrid's recurrent state, besides the one of each seat
    window_pages: int = 0  # if windowed layers have a pool of their own


def context_limit(config: Any, settings: ModelSettings) -> int:
    parts = (config.get_text_config(), getattr(config, "encoder", None))
    limit = min(filter(None, map(_stated_limit, parts)), default=None)
    if not limit or hasattr(config, "relative_attention_num_buckets"):  # T5 states only what it was trained on
        return settings.max_context or limit or UNSTATED_CONTEXT
    return checked_context(config, settings, limit)


def checked_context(config: Any, settings: ModelSettings, positions: int) -> int:
    """--max-context, or else the usual context, of a model that states so many `positions`."""
    usual, most = traits.rope_reach(config, positions)
    if settings.max_context and settings.max_context > most:
        dynamic = any(each.get("rope_type") == "dynamic" for each in traits.rope_kinds(config))
        why = " Past that, dynamic RoPE would let one request change another's answer; YaRN doesn't." * dynamic
        raise StartupError(f"--max-context is {settings.max_context}, but {settings.model} allows at most {most}.{why}")
    return settings.max_context or usual


def refuse_without_pages(settings: ModelSettings, reason: str, generates: bool = True) -> None:
    """For a model that won't run on the paged runner, whose cache and steps are the only ones that are Baton's own."""
    given: dict[str, object] = {"--kv-dtype": settings.kv_dtype != "auto"}
    if generates:  # an encoder has its own words for these
        given |= {"--kv-dir": settings.kv_dir, "--lora": settings.lora}
    if flag := next((flag for flag, value in given.items() if value), None):
        fix = "Use --adapter" if flag == "--lora" else f"Leave out {flag}"
        raise StartupError(f"{flag} needs the paged runner, which {settings.model} won't run on: {reason}. {fix}.")


def _stated_limit(config: Any) -> int | None:
    return next((value for name in LIMIT_NAMES if (value := getattr(config, name, None) or 0) > 0), None)


def size_cache(
    settings: ModelSettings,
    context: int,
    room: dict[torch.device, int],
    token_bytes: dict[torch.device, int],
    window: int | None,
    cpu_bytes: int = CPU_KV_BYTES,
) -> Capacity:
    on_cpu = all(device.type == "cpu" for device in token_bytes)
    max_batch, step_tokens = step_limits(settings, on_cpu)
    page_bytes = PAGE_SIZE * sum(token_bytes.values())
    fit = min(room[device] // (size * PAGE_SIZE) for device, size in token_bytes.items() if size)
    longest = context if window is None else min(context, window + step_tokens + PAGE_SIZE)
    one_sequence = -(-longest // PAGE_SIZE)

    if settings.kv_memory:
        pages = settings.kv_memory // page_bytes
        if pages > fit:
            raise StartupError(
                f"Not enough memory for --kv-memory {format_size(settings.kv_memory)}: "
                f"{format_size(max(0, fit) * page_bytes)} is left after the weights. Ask for less."
            )
    elif on_cpu:
        wanted = min(max(cpu_bytes // page_bytes, one_sequence), max_batch * one_sequence)
        pages = min(fit, max(min(wanted, fit // 2), min(one_sequence, cpu_bytes // page_bytes)))
    else:
        pages = fit

    warnings: tuple[str, ...] = ()
    if pages < one_sequence:
        holds = f"the KV cache holds {max(0, pages) * PAGE_SIZE} tokens, and a full context is {context}"
        advice = _more_memory(settings, on_cpu, left=pages < fit)
        if settings.max_context or pages < 1:
            raise StartupError(f"Not enough memory: {holds}. Lower --max-context, or {advice}.")
        context = pages * PAGE_SIZE
        warnings = (f"The context is limited to {context} tokens: {holds}. For more, {advice}.",)
    return Capacity(pages, pages * page_bytes, context, max_batch, step_tokens, warnings)


def size_hybrid(
    settings: ModelSettings,
    context: int,
    room: dict[torch.device, int],
    token_bytes: dict[torch.device, int],
    state_bytes: dict[torch.device, int],
) -> Capacity:
    """For pages beside recurrent states."""
    on_cpu = all(device.type == "cpu" for device in token_bytes)
    most, _ = step_limits(settings, on_cpu)
    fit = _second_pool(settings, context, room, token_bytes, state_bytes) - 1  # one stays blank
    states = max(STATES_A_SEAT, min(fit, STATES_A_SEAT * max(most, 16)))
    seats = min(most, states - STATES_A_SEAT + 1 if settings.max_batch else states // STATES_A_SEAT)
    taken = {device: (states + 1) * size for device, size in state_bytes.items()}
    capacity = _size_rest(settings.model_copy(update={"max_batch": seats}), context, room, token_bytes, taken)
    fewer = _fewer_seats(settings, seats, sum(state_bytes.values()), on_cpu, left=bool(settings.kv_memory) or on_cpu)
    if not settings.max_batch and seats < FEW_SEATS:
        fewer = (f"The batch is limited to {seats}, by the room for states. For more, lower --max-context.",)
    return replace(capacity, warnings=capacity.warnings + fewer, snapshots=states - seats)


def size_windowed(
    settings: ModelSettings,
    context: int,
    room: dict[torch.device, int],
    token_bytes: dict[torch.device, int],
    window_bytes: dict[torch.device, int],
    window: int,
    sees: bool = False,
) -> Capacity:
    """For a model with a window in only some layers, whose part of `token_bytes` is `window_bytes`."""
    max_batch, step_tokens = step_limits(settings, all(device.type == "cpu" for device in token_bytes))
    full = {device: size - window_bytes[device] for device, size in token_bytes.items()}
    page = {device: PAGE_SIZE * size for device, size in window_bytes.items()}
    least = -(-(window + max(step_tokens, sees * LONGEST_IMAGE)) // PAGE_SIZE) + 1
    useful = least + 2 * max_batch * (window // PAGE_SIZE + 2)  # as many conversations cached as running
    pages = max(least, min(useful, _second_pool(settings, context, room, full, page)))
    if least * PAGE_SIZE < context:
        with suppress(StartupError):  # the one pool's message is the plainer
            capacity = _size_rest(
                settings, context, room, full, {device: pages * size for device, size in page.items()}
            )
            if capacity.pages > pages:
                return replace(capacity, window_pages=pages)
    return size_cache(settings, context, room, token_bytes, None)


def _second_pool(
    settings: ModelSettings,
    context: int,
    room: dict[torch.device, int],
    token_bytes: dict[torch.device, int],
    item_bytes: dict[torch.device, int],
) -> int:
    """How many items fit in half the cache's memory, or in less if a full context needs the room.

    A context that nobody asked for leaves them a quarter, since models state ones that would take everything.
    """
    shares = [(room[device], token_bytes[device], size) for device, size in item_bytes.items() if size]
    if settings.kv_memory or all(device.type == "cpu" for device in token_bytes):
        shares.append((settings.kv_memory or CPU_KV_BYTES, sum(token_bytes.values()), sum(item_bytes.values())))
    return min(
        min(space // 2, max(space - (context + PAGE_SIZE) * token, 0 if settings.max_context else space // 4)) // item
        for space, token, item in shares
    )


def _size_rest(
    settings: ModelSettings,
    context: int,
    room: dict[torch.device, int],
    token_bytes: dict[torch.device, int],
    taken: dict[torch.device, int],
) -> Capacity:
    """The pages that fit beside what is `taken`, which counts as a part of the cache."""
    total = sum(taken.values())
    rest = settings.model_copy(update={"kv_memory": settings.kv_memory and max(1, settings.kv_memory - total)})
    left = {device: room[device] - size for device, size in taken.items()}
    capacity = size_cache(rest, context, left, token_bytes, None, max(CPU_KV_BYTES - total, CPU_KV_BYTES // 2))
    return replace(capacity, kv_bytes=capacity.kv_bytes + total)


def size_states(
    settings: ModelSettings,
    context: int,
    room: dict[torch.device, int],
    token_bytes: dict[torch.device, int],
    fixed_bytes: dict[torch.device, int],
) -> Capacity:
    """For a cache per sequence. What doesn't grow is set aside for every seat, and pages count the rest."""
    seat = {device: fixed_bytes[device] + size * min(context, TYPICAL_CONTEXT) for device, size in token_bytes.items()}
    on_cpu = all(device.type == "cpu" for device in seat)
    seats, _ = step_limits(settings, on_cpu)
    fit = min(room[device] // size for device, size in seat.items())
    if fixed := sum(fixed_bytes.values()):
        budget = settings.kv_memory or (CPU_KV_BYTES if on_cpu else None)
        seats = max(1, min(seats, fit, budget // sum(seat.values()) if budget else fit))
    left = {device: room[device] - seats * size for device, size in fixed_bytes.items()}
    kv_memory = settings.kv_memory and max(1, settings.kv_memory - seats * fixed)
    rest = settings.model_copy(update={"max_batch": seats, "kv_memory": kv_memory})
    capacity = size_cache(rest, context, left, token_bytes, None)

    pages = min(capacity.pages, seats * -(-capacity.max_context // PAGE_SIZE))  # more could never be used
    warnings = capacity.warnings + _fewer_seats(settings, seats, fixed, on_cpu, left=seats < fit)
    kv_bytes = pages * PAGE_SIZE * sum(token_bytes.values()) + seats * fixed
    return replace(capacity, pages=pages, kv_bytes=kv_bytes, warnings=warnings)


def _fewer_seats(settings: ModelSettings, seats: int, state: int, on_cpu: bool, left: bool) -> tuple[str, ...]:
    if seats >= (settings.max_batch or 0):
        return ()
    cause = f"each sequence keeps {format_size(state)} of state"
    return (f"--max-batch is limited to {seats}: {cause}. For more, {_more_memory(settings, on_cpu, left)}.",)


def _more_memory(settings: ModelSettings, on_cpu: bool, left: bool) -> str:
    """What would give the cache more. --kv-memory helps only while some memory is `left`."""
    if left:
        return "raise --kv-memory"
    ways = [] if on_cpu else ["join GPUs with a plus in --devices"]
    if settings.max_memory or not on_cpu:
        ways.append("raise --max-memory")
    if not settings.quantize:
        ways.append("use --quantize")
    return ", or ".join([*ways, "lower --max-batch or --step-tokens"])


def step_limits(settings: ModelSettings, on_cpu: bool, encoder: bool = False) -> tuple[int, int]:
    """The most sequences and the most tokens in one step."""
    cpu_tokens, gpu_tokens = (1024, 8192) if encoder else (256, 2048)  # no stream waits behind an encoder's step
    return settings.max_batch or (64 if on_cpu else 256), settings.step_tokens or (cpu_tokens if on_cpu else gpu_tokens)
