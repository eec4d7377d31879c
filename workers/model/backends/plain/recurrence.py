"""Recurrent layers in plain torch, a sequence at a time. It is also the interface of the other back ends' kernels.

A pool of states is float32, [slots, heads, key size, value size], and the order within a slot is the back end's own
affair. Each sequence starts from its slot in `layout.sources`, and a token's state is kept if `layout.saves` names one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.model.backends.layout import BatchLayout

CHUNK = 64  # tokens whose updates are worked out together
NORM_EPSILON = 1e-6


class Scan(NamedTuple):
    """For each token and head: state = state * exp(log_decay) + key x (rate * value), and the result is query @ state.

    That is Mamba-2. The gated `delta` rule first takes key @ state from the value. Its queries and keys are scaled to
    length 1, and its result is divided by the root of the key size.
    """

    query: Tensor  # [T, groups, key size]; each group serves as many heads in a row
    key: Tensor
    value: Tensor  # [T, heads, value size], like the result
    log_decay: Tensor  # [T, heads]
    rate: Tensor
    delta: bool


class Recurrence:
    """The kernels of a convolution and of a scan."""

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, layout: BatchLayout
    ) -> Tensor:
        """A causal convolution of each channel. x: [T, C]. weight: [C, width]. A state is the last width - 1 inputs."""
        result = torch.empty(x.shape, dtype=torch.float32, device=x.device)
        for source, pieces in _pieces(layout):
            state = states[source, 0]
            for rows, slot in pieces:
                inputs = torch.cat([state, x[rows].float()])
                result[rows] = (inputs.unfold(0, weight.shape[1], 1) * weight).sum(-1)
                state = inputs[-len(state) :]
                states[slot, 0] = state
        result = result if bias is None else result + bias
        return (F.silu(result) if silu else result).to(x.dtype)

    def scan(self, scan: Scan, states: Tensor, layout: BatchLayout) -> Tensor:
        heads, size = states.shape[1:3]
        query, key, value, log_decay, rate = (each.float().transpose(0, 1) for each in scan[:5])  # heads first
        if scan.delta:
            query, key = (x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for x in (query, key))
            query = query * size**-0.5
        query, key = (x[:, None].expand(-1, heads // len(x), -1, -1).flatten(0, 1) for x in (query, key))
        result = torch.empty_like(value)
        for source, pieces in _pieces(layout):
            state = states[source]
            for rows, slot in pieces:
                for start in range(rows.start, rows.stop, CHUNK):
                    part = slice(start, min(start + CHUNK, rows.stop))
                    inputs = (each[:, part] for each in (query, key, value, log_decay[..., None], rate[..., None]))
                    result[:, part], state = _chunk(state, scan.delta, *inputs)
                states[slot] = state
        return result.transpose(0, 1).to(scan.value.dtype)


PLAIN = Recurrence()


def _chunk(state: Tensor, delta: bool, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The results of some tokens and the state after them, as matrix products. inputs: each [heads, tokens, ...]."""
    query, key, value, log_decay, rate = inputs
    total = log_decay.cumsum(1)
    since_start, until_end = total.exp(), (total[:, -1:] - total).exp()
    between = (total - total.mT).clamp(max=0).exp().tril()  # how much of token j's update is left at token i
    if delta:  # each update depends on those before it
        system, known = rate * (key @ key.mT) * between, rate * (value - since_start * (key @ state))
        update = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
    else:
        update = rate * value
    result = since_start * (query @ state) + (query @ key.mT * between) @ update
    return result, since_start[:, -1:] * state + (key * until_end).mT @ update


def _pieces(layout: BatchLayout) -> Iterator[tuple[int, list[tuple[slice, int]]]]:
    """Each sequence's first slot, and the rows up to each save with its slot."""
    row = 0
    for index, span in enumerate(layout.spans):
        source, saves = span.states(index)
        pieces, start = [], span.start
        for stop, slot in saves:
            pieces.append((slice(row, row := row + stop - start), slot))
            start = stop
        yield source, pieces
