"""How many tokens of KV a worker gets, and so how long a context it can promise."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from workers.engine.cache import PAGE_SIZE
from workers.protocol.errors import StartupError
from workers.protocol.settings import ModelSettings
from workers.protocol.units import format_size

CPU_KV_BYTES = 4 * 2**30  # a GPU is ours to fill, but RAM is shared with the rest of the machine
UNSTATED_CONTEXT = 4096
TYPICAL_CONTEXT = 1024  # for dividing memory between states of fixed size and KV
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
    pages: int
    kv_bytes: int
    max_context: int
    max_batch: int
    step_tokens: int
    warnings: tuple[str, ...]


def context_limit(config: Any, settings: ModelSettings) -> int:
    parts = (config.get_text_config(), getattr(config, "encoder", None))
    limit = min(filter(None, map(_stated_limit, parts)), default=None)
    relative = hasattr(config, "relative_attention_num_buckets")  # T5 states only the length that it was trained on
    if limit and not relative and settings.max_context and settings.max_context > limit:
        raise StartupError(f"--max-context is {settings.max_context}, but {settings.model} allows at most {limit}.")
    return settings.max_context or limit or UNSTATED_CONTEXT


def _stated_limit(config: Any) -> int | None:
    return next((value for name in LIMIT_NAMES if (value := getattr(config, name, None) or 0) > 0), None)


def size_cache(
    settings: ModelSettings,
    context: int,
    room: dict[torch.device, int],
    token_bytes: dict[torch.device, int],
    window: int | None,
) -> Capacity:
    on_cpu = all(device.type == "cpu" for device in token_bytes)
    max_batch, step_tokens = step_limits(settings, on_cpu)
    page_bytes = PAGE_SIZE * sum(token_bytes.values())
    fit = min(room[device] // (size * PAGE_SIZE) for device, size in token_bytes.items())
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
        wanted = min(max(CPU_KV_BYTES // page_bytes, one_sequence), max_batch * one_sequence)
        pages = min(fit, max(min(wanted, fit // 2), min(one_sequence, CPU_KV_BYTES // page_bytes)))
    else:
        pages = fit

    warnings: tuple[str, ...] = ()
    if pages < one_sequence:
        holds = f"the KV cache holds {max(0, pages) * PAGE_SIZE} tokens, and a full context is {context}"
        if settings.max_context or pages < 1:
            raise StartupError(
                f"Not enough memory: {holds}. Lower --max-context, or raise --kv-memory or --max-memory."
            )
        context = pages * PAGE_SIZE
        warnings = (f"The context is limited to {context} tokens: {holds}. Raise --kv-memory for more.",)
    return Capacity(pages, pages * page_bytes, context, max_batch, step_tokens, warnings)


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
    if fixed := sum(fixed_bytes.values()):
        limits = [room[device] // size for device, size in seat.items()]
        if budget := settings.kv_memory or (CPU_KV_BYTES if on_cpu else None):
            limits.append(budget // sum(seat.values()))
        seats = max(1, min(seats, *limits))
    left = {device: room[device] - seats * size for device, size in fixed_bytes.items()}
    kv_memory = settings.kv_memory and max(1, settings.kv_memory - seats * fixed)
    rest = settings.model_copy(update={"max_batch": seats, "kv_memory": kv_memory})
    capacity = size_cache(rest, context, left, token_bytes, None)

    pages = min(capacity.pages, seats * -(-capacity.max_context // PAGE_SIZE))  # more could never be used
    warnings = capacity.warnings
    if seats < (settings.max_batch or 0):
        warnings += (
            f"--max-batch is limited to {seats}: each sequence keeps {format_size(fixed)} of state. "
            "Raise --kv-memory for more.",
        )
    kv_bytes = pages * PAGE_SIZE * sum(token_bytes.values()) + seats * fixed
    return replace(capacity, pages=pages, kv_bytes=kv_bytes, warnings=warnings)


def step_limits(settings: ModelSettings, on_cpu: bool, encoder: bool = False) -> tuple[int, int]:
    """The most sequences and the most tokens in one step."""
    cpu_tokens, gpu_tokens = (1024, 8192) if encoder else (256, 2048)  # no stream waits behind an encoder's step
    return settings.max_batch or (64 if on_cpu else 256), settings.step_tokens or (cpu_tokens if on_cpu else gpu_tokens)
