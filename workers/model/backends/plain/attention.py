"""Paged attention in plain torch. It runs on every device, and the kernels are tested against it."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workers.model.backends.layout import AttentionOptions, BatchLayout
from workers.model.backends.plain import int8_cache
from workers.model.transfer import upload

MAX_GATHERED = 1 << 15  # KV positions copied at once, which bounds a step's temporary memory
MAX_SCORES = 1 << 20  # query-key pairs a head at once, for the same reason


@dataclass(frozen=True)
class Group:
    """B sequences that attend together, each with Q queries and K keys."""

    rows: Tensor  # [B, Q]: rows of the flat batch
    slots: Tensor  # [B, K]
    visible: Tensor  # [B, 1, Q, K]


def attend(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cache: Tensor,
    layout: BatchLayout,
    options: AttentionOptions,
) -> Tensor:
    for pool, new in zip(cache, (key, value), strict=False):
        if new is not None:
            write(pool, layout.slots, new, options.rank)

    if options.window not in layout.memo:
        layout.memo[options.window] = _plan(layout, options.window)
    result = query.new_empty(query.shape)
    for group in layout.memo[options.window]:
        queries = query[group.rows].transpose(1, 2)
        keys = gather(cache[0], group.slots, options.rank, query.dtype)
        # A whole key stands in for a latent's value, since SDPA's fast kernels want the two of one size.
        values = keys if options.rank else gather(cache[1], group.slots, None, query.dtype)
        result[group.rows] = _softmax(queries, keys, values, group.visible, options).transpose(1, 2)
    return result[..., : options.rank]


def _plan(layout: BatchLayout, window: int | None) -> list[Group]:
    """Decoding sequences of like length attend together, padded. Each run of prompt tokens attends alone."""
    groups, row = [], 0
    decoding: dict[int, list[tuple[int, int, int]]] = {}
    for index, span in enumerate(layout.spans):
        start, stop = span.start, span.stop
        reach = min(stop, window or stop)
        if stop - start == 1:
            decoding.setdefault(max(reach, 64).bit_length(), []).append((index, row, start))
        else:
            size = max(16, MAX_SCORES // reach)
            for at in range(start, stop, size):
                groups.append(_group(layout, [(index, row + at - start, at)], min(size, stop - at), window))
        row += stop - start
    for bits, members in decoding.items():
        size = max(1, MAX_GATHERED >> bits)
        groups += [_group(layout, members[at : at + size], 1, window) for at in range(0, len(members), size)]
    return groups


def _group(layout: BatchLayout, members: list[tuple[int, int, int]], count: int, window: int | None) -> Group:
    """Each member is a sequence's index, its first query's row and that query's position."""
    device = layout.slots.device
    index, row, start = upload(members, device, np.int64).T[:, :, None]  # each [B, 1]
    furthest = max(position for _, _, position in members)
    behind = furthest if window is None else min(furthest, window - 1)
    steps = torch.arange(count, device=device)
    key_at = (start - behind).clamp(min=0) + torch.arange(behind + count, device=device)
    distance = (start + steps)[:, :, None] - key_at[:, None, :]
    visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
    # Padding rereads the sequence's own last slot: a stranger's could hold NaN, which no mask removes.
    key_at = key_at.minimum(start + count - 1)
    slots = layout.page_table[index, key_at // layout.page_size].long() * layout.page_size + key_at % layout.page_size
    return Group(row + steps, slots, visible[:, None])


def write(pool: Tensor, slots: Tensor, new: Tensor, rank: int | None) -> None:
    """Put [T, KV heads, head size] in a cache's keys or its values."""
    if pool.dtype == torch.int8:
        int8_cache.write(pool, slots, new, rank)
    else:
        pool.flatten(1, 2).index_copy_(1, slots, new.transpose(0, 1))


def gather(pool: Tensor, slots: Tensor, rank: int | None, dtype: torch.dtype) -> Tensor:
    """[B, K] slots of a cache's keys or values -> [B, KV heads, K, head size]. Selecting whole rows is fastest."""
    if pool.dtype == torch.int8:
        return int8_cache.read(pool, slots, rank, dtype)
    store = pool.flatten(1, 2)
    heads, capacity, size = store.shape
    rows = slots[:, None] + torch.arange(0, heads * capacity, capacity, device=slots.device)[:, None]
    return store.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, size)


def _softmax(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions) -> Tensor:
    """query and the result: [B, heads, Q, head size]. key, value: [B, KV heads, K, head size]."""
    batch, heads, count, size = query.shape
    grouped = (batch, key.shape[1], -1, size)  # heads that share keys become more queries of one head
    if options.softcap is None and options.sinks is None:
        # `enable_gqa` with a mask would select the slowest kernel on CUDA, which copies the keys for every head.
        visible = visible.repeat(1, 1, heads // key.shape[1], 1)
        seen = F.scaled_dot_product_attention(query.reshape(grouped), key, value, visible, scale=options.scale)
        return seen.reshape(query.shape)
    scores = (query.reshape(grouped).float() @ key.mT.float()).view(batch, heads, count, -1) * options.scale
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        total = total.logaddexp(options.sinks.float().view(1, heads, 1, 1))
    weights = (scores - total).exp().to(value.dtype)
    return (weights.view(batch, key.shape[1], -1, key.shape[2]) @ value).view(query.shape)
