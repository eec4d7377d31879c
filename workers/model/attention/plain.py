"""Paged attention in plain torch. It runs on every device, and the kernels are tested against it."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workers.model.attention.layout import Layout, Options
from workers.model.transfer import upload

MAX_GATHERED = 1 << 15  # KV positions copied at once, which bounds a step's temporary memory
MAX_SCORES = 1 << 20  # query-key pairs a head at once, for the same reason


@dataclass(frozen=True)
class Group:
    """B sequences that attend together, each with Q queries and K keys."""

    rows: Tensor  # [B, Q]: rows of the flat batch
    slots: Tensor  # [B, K]
    visible: Tensor  # [B, 1, Q, K]


def attend(query: Tensor, key: Tensor, value: Tensor, cache: Tensor, layout: Layout, options: Options) -> Tensor:
    keys, values = cache.flatten(2, 3)  # [KV heads, slots, head size]
    keys.index_copy_(1, layout.slots, key.transpose(0, 1))
    values.index_copy_(1, layout.slots, value.transpose(0, 1))

    if options.window not in layout.memo:
        layout.memo[options.window] = _plan(layout, options.window)
    result = query.new_empty(query.shape)
    for group in layout.memo[options.window]:
        queries = query[group.rows].transpose(1, 2)
        seen = _softmax(queries, _gather(keys, group.slots), _gather(values, group.slots), group.visible, options)
        result[group.rows] = seen.transpose(1, 2)
    return result


def _plan(layout: Layout, window: int | None) -> list[Group]:
    """Decoding sequences of like length attend together, padded. Each run of prompt tokens attends alone."""
    groups, row = [], 0
    decoding: dict[int, list[tuple[int, int, int]]] = {}
    for index, (start, stop, _) in enumerate(layout.spans):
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


def _group(layout: Layout, members: list[tuple[int, int, int]], count: int, window: int | None) -> Group:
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


def _gather(store: Tensor, slots: Tensor) -> Tensor:
    """[KV heads, slots, head size] and [B, K] -> [B, KV heads, K, head size]. Selecting whole rows is fastest."""
    heads, capacity, size = store.shape
    rows = slots[:, None] + torch.arange(0, heads * capacity, capacity, device=slots.device)[:, None]
    return store.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, size)


def _softmax(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: Options) -> Tensor:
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
