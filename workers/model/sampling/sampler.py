"""Logits to tokens. A token depends only on its logits, the request's seed, the choice's index and the position.

The pick is a Gumbel race rather than a walk along the cumulative distribution. Logits shift in their last bits
with the shape of the batch; a race changes only on a near tie, while in a walk every small token's interval moves.
The race has two rounds, first among blocks of the vocabulary and then within the winner, so that a row needs a few
hundred random numbers and not one for each token. They are the same on every kind of device.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from workers.model.sampling.penalties import Penalties, SampleRow
from workers.model.transfer import upload
from workers.protocol.messages import Sampling

BLOCK = 256
GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


Change = tuple[int, list[int], ArrayLike]  # a row, some token ids, and a value for all of them or for each
Draw = Callable[[Tensor, list[Sampling], NDArray[np.float32]], Tensor]


class Sampler:
    """Adjusts each row's logits as its request asks, and draws a token with a back end's kernel or with `draw`."""

    def __init__(self, kernel: Draw | None = None) -> None:
        self._draw = kernel or draw
        self.penalties = Penalties()

    def sample(self, logits: Tensor, rows: list[SampleRow]) -> Tensor:
        """[R, vocabulary] -> [R]. It may overwrite the logits."""
        logits = self.bias(logits.float(), rows)
        self.penalties.apply(logits, rows)
        noise = _noise(rows, -(-logits.shape[1] // BLOCK) + BLOCK)
        tokens = self._draw(logits, [row.request.sampling for row in rows], noise)
        self.penalties.keep(tokens, rows)
        return tokens

    def bias(self, logits: Tensor, rows: list[SampleRow]) -> Tensor:
        """With `logit_bias` and `min_tokens` applied, for all rows at once. They are float32 if anything changed."""
        biases: list[Change] = []
        bans: list[Change] = []
        for number, row in enumerate(rows):
            if not row.biased:
                continue
            request = row.request
            if bias := request.sampling.logit_bias:
                biases.append((number, list(bias), list(bias.values())))
            # Under a grammar, its mask sees to this.
            if request.min_tokens and row.position - len(request.prompt) < request.min_tokens and not request.grammar:
                bans.append((number, request.stop_ids, -np.inf))
        if biases or bans:
            logits = logits.float()
            _add(logits, biases)
            _add(logits, bans)
        return logits


def _add(logits: Tensor, changes: list[Change]) -> None:
    if changes:
        rows = np.concatenate([np.full(len(ids), row) for row, ids, _ in changes])
        columns = np.concatenate([np.asarray(ids, np.int64) for _, ids, _ in changes])
        values = np.concatenate([np.broadcast_to(value, len(ids)) for _, ids, value in changes])
        cells = tuple(upload([rows, columns], logits.device, np.int64))
        logits[cells] += upload(values, logits.device, np.float32)


def _noise(rows: list[SampleRow], width: int) -> NDArray[np.float32]:
    """[R, width] exponential variates: a counter-based generator, keyed by seed, choice and position."""
    seeds = np.array([row.request.sampling.seed % 2**64 for row in rows], dtype=np.uint64)
    places = np.array([row.request.choice << 32 | row.position for row in rows], dtype=np.uint64)
    keys = _mix(_mix(seeds) ^ places)
    bits = _mix(keys[:, None] + np.arange(width, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2.0**52
    return (-np.log(uniform)).astype(np.float32)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def draw(logits: Tensor, samplings: list[Sampling], noise: NDArray[np.float32]) -> Tensor:
    """Temperature, top-k, top-p and min-p, in transformers' order, then the race. Nothing waits for the device.

    noise: [R, blocks + BLOCK]. Tokens that tie at a cut-off are all kept, unless the cut leaves room for only one.
    """
    best, likeliest = logits.max(-1, keepdim=True)
    if all(each.temperature < GREEDY_BELOW for each in samplings):
        return likeliest[:, 0]
    vocabulary = logits.shape[1]
    limits = [each.top_k if 0 < each.top_k < vocabulary else 0 for each in samplings]
    values = [(each.temperature, limit, each.top_p, each.min_p) for each, limit in zip(samplings, limits, strict=True)]
    temperature, top_k, top_p, min_p = upload(values, logits.device, np.float32).T[:, :, None]  # each [R, 1]
    greedy = (temperature < GREEDY_BELOW) | (top_k == 1)

    weights = logits.sub_(best).div_(temperature.clamp(min=GREEDY_BELOW)).exp_()  # the likeliest weighs 1
    weights.nan_to_num_(0)  # a broken row fails later, alone; here it must only stay in bounds
    top = weights.topk(max(limits)).values if any(limits) else weights.new_ones(len(weights), 1)
    if any(limits):
        weights *= weights >= top.gather(1, (top_k.long() - 1).clamp(min=0)) * (top_k > 0)
    floor = min_p
    if any(each.top_p < 1 for each in samplings):
        mass = top_p * weights.sum(-1, keepdim=True)
        greedy |= (mass <= 1) & (top_p < 1)
        nucleus = _nucleus_floor(top, mass)  # right for the rows with a top-k, which so need no sort
        if unlimited := [row for row, each in enumerate(samplings) if each.top_p < 1 and not limits[row]]:
            rows = upload(unlimited, logits.device, np.int64)
            nucleus.index_copy_(0, rows, _nucleus_floor(_descending(weights[rows]), mass[rows]))
        floor = floor.maximum(nucleus * (top_p < 1))
    weights *= weights >= floor

    race = upload(noise, logits.device)
    blocks = F.pad(weights, (0, -vocabulary % BLOCK)).view(len(weights), -1, BLOCK)
    block = (blocks.sum(-1) / race[:, :-BLOCK]).argmax(-1, keepdim=True)
    within = blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0]
    drawn = block * BLOCK + (within / race[:, -BLOCK:]).argmax(-1, keepdim=True)
    return torch.where(greedy, likeliest, drawn)[:, 0]


def _nucleus_floor(descending: Tensor, mass: Tensor) -> Tensor:
    """The largest weight w such that the weights >= w add up to `mass`. Sorted [R, N] and [R, 1] -> [R, 1]."""
    short = torch.searchsorted(descending.cumsum(1), mass)
    return descending.gather(1, short.clamp_(max=descending.shape[1] - 1))


def _descending(weights: Tensor) -> Tensor:
    """A histogram would need no sort, but on a GPU its atomic adds queue up at the few bins that hold the tail."""
    if weights.is_cpu:  # NumPy's sort uses SIMD, and is many times faster than torch's
        return torch.from_numpy(np.sort(weights.numpy())).flip(1)
    return weights.sort(descending=True).values
