"""How many tokens of KV a worker gets, and so how long a context it can promise."""

from dataclasses import dataclass
from typing import Any

import torch

from workers.engine.cache import PAGE_SIZE
from workers.protocol.errors import StartupError
from workers.protocol.settings import ModelSettings
from workers.protocol.units import format_size

CPU_KV_BYTES = 4 * 2**30  # a GPU is ours to fill, but RAM is shared with the rest of the machine
UNSTATED_CONTEXT = 4096


@dataclass(frozen=True)
class Capacity:
    pages: int
    kv_bytes: int
    max_context: int
    max_batch: int
    step_tokens: int
    warnings: tuple[str, ...]


def context_limit(config: Any, settings: ModelSettings) -> int:
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
    text = config.get_text_config()
    limit: int | None = next((value for name in names if (value := getattr(text, name, None))), None)
    if limit and settings.max_context and settings.max_context > limit:
        raise StartupError(f"--max-context is {settings.max_context}, but {settings.model} allows at most {limit}.")
    return settings.max_context or limit or UNSTATED_CONTEXT


def size_cache(
    settings: ModelSettings,
    context: int,
    room: dict[torch.device, int],
    token_bytes: dict[torch.device, int],
    window: int | None,
) -> Capacity:
    on_cpu = all(device.type == "cpu" for device in token_bytes)
    max_batch = settings.max_batch or (64 if on_cpu else 256)
    step_tokens = settings.step_tokens or (256 if on_cpu else 2048)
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
