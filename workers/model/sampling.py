"""Logits to tokens. A token depends only on its logits, the request's seed, the choice's index and the position.

The pick is a Gumbel race rather than a walk along the cumulative distribution. Logits shift in their last bits
with the shape of the batch; a race changes only on a near tie, while in a walk every small token's interval moves.
The race has two rounds, first among blocks of the vocabulary and then within the winner, so that a row needs a few
hundred random numbers and not one for each token. They are made on the host, the same for every kind of device.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from workers.model.transfer import upload
from workers.protocol.messages import GenerateRequest, Sampling

BLOCK = 256
GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


class Row(NamedTuple):
    """One token to choose."""

    request: GenerateRequest
    tokens: list[int]  # all that came before it


Change = tuple[int, list[int], ArrayLike]  # a row, some token ids, and a value for all of them or for each
Draw = Callable[[Tensor, list[Sampling], NDArray[np.float32]], Tensor]


def sample(logits: Tensor, rows: list[Row], draw: Draw) -> Tensor:
    """float32 [R, vocabulary] -> [R]. Overwrites the logits."""
    _adjust(logits, rows)
    return draw(logits, [row.request.sampling for row in rows], _noise(rows, -(-logits.shape[1] // BLOCK) + BLOCK))


def _adjust(logits: Tensor, rows: list[Row]) -> None:
    """Each kind of change is made for all rows at once: a GPU would spend longer on launches than on the step."""
    biases: list[Change] = []
    repeats: list[Change] = []
    penalties: list[Change] = []
    bans: list[Change] = []
    for number, (request, tokens) in enumerate(rows):
        sampling = request.sampling
        if sampling.logit_bias:
            biases.append((number, list(sampling.logit_bias), list(sampling.logit_bias.values())))
        if sampling.repetition_penalty != 1:  # on the prompt too, as in transformers
            repeats.append((number, list(set(tokens)), sampling.repetition_penalty))
        if sampling.frequency_penalty or sampling.presence_penalty:  # on the answer only, as at OpenAI
            said, counts = np.unique(tokens[len(request.prompt) :], return_counts=True)
            penalties.append((number, said.tolist(), counts * sampling.frequency_penalty + sampling.presence_penalty))
        if len(tokens) - len(request.prompt) < request.min_tokens and not request.grammar:  # or its mask does this
            bans.append((number, request.stop_ids, -np.inf))

    _apply(logits, biases, torch.add)
    _apply(logits, repeats, lambda old, factor: torch.where(old > 0, old / factor, old * factor))
    _apply(logits, penalties, torch.sub)
    _apply(logits, bans, torch.add)


def _apply(logits: Tensor, changes: list[Change], combine: Callable[[Tensor, Tensor], Tensor]) -> None:
    if changes:
        rows = np.concatenate([np.full(len(ids), row) for row, ids, _ in changes])
        columns = np.concatenate([np.asarray(ids, np.int64) for _, ids, _ in changes])
        values = np.concatenate([np.broadcast_to(value, len(ids)) for _, ids, value in changes])
        cells = tuple(upload([rows, columns], logits.device, np.int64))
        logits[cells] = combine(logits[cells], upload(values, logits.device, np.float32))


def _noise(rows: list[Row], width: int) -> NDArray[np.float32]:
    """[R, width] exponential variates: a counter-based generator, keyed by seed, choice and position."""
    seeds = np.array([row.request.sampling.seed % 2**64 for row in rows], dtype=np.uint64)
    places = np.array([row.request.choice << 32 | len(row.tokens) for row in rows], dtype=np.uint64)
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
    """Temperature, top-k, top-p and min-p, in transformers' order, then the race. No sort and no device sync.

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
    if any(limits):
        kth = weights.topk(max(limits)).values.gather(1, (top_k.long() - 1).clamp(min=0))
        weights *= weights >= kth * (top_k > 0)
    floor = min_p
    if any(each.top_p < 1 for each in samplings):
        mass = top_p * weights.sum(-1, keepdim=True)
        greedy |= (mass <= 1) & (top_p < 1)
        floor = floor.maximum(_nucleus_floor(weights, mass) * (top_p < 1))
    weights *= weights >= floor

    race = upload(noise, logits.device)
    blocks = F.pad(weights, (0, -vocabulary % BLOCK)).view(len(weights), -1, BLOCK)
    block = (blocks.sum(-1) / race[:, :-BLOCK]).argmax(-1, keepdim=True)
    within = blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0]
    drawn = block * BLOCK + (within / race[:, -BLOCK:]).argmax(-1, keepdim=True)
    return torch.where(greedy, likeliest, drawn)[:, 0]


def _nucleus_floor(weights: Tensor, mass: Tensor) -> Tensor:
    """The largest weight w such that the weights >= w add up to `mass`. [R, vocabulary] and [R, 1] -> [R, 1].

    Floats in [0, 1] order as their 30 low bits do, so histograms find w ten bits at a time.
    """
    bits = weights.view(torch.int32).long()
    floor = torch.zeros_like(mass, dtype=torch.int64)
    for shift in (20, 10, 0):
        # Bin 0 takes all below the range that is still open, and bin 1025 all above it.
        bins = (bits >> shift).sub_((floor >> shift) - 1).clamp_(0, 1025)
        from_top = weights.new_zeros(len(weights), 1026).scatter_add_(1, bins, weights).flip(1).cumsum(1)
        digit = 1024 - (from_top < mass).sum(1, keepdim=True)
        floor += digit.clamp(0, 1023) << shift
    return floor.int().view(torch.float32).clamp(max=1)
