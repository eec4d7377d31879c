"""Joins and cuts quantised matrices that are still in their files."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from workers.checkpoint.quantized.weight import SMALLEST_GROUP, QuantizedWeight, Scheme, StoredWeight, Unsupported


def common_scheme(schemes: Sequence[Scheme]) -> Scheme:
    """The narrowest that can hold weights of all of these."""
    codes = {each.code for each in schemes}
    if len(codes) > 1 and "e4m3" in codes:
        raise Unsupported("experts that mix FP8 with other kinds")
    widest = Scheme(8, None, True) if len(codes) > 1 else max(schemes, key=lambda each: each.bits)
    group = math.gcd(*(each.group or 0 for each in schemes)) or None
    return widest._replace(group=group, symmetric=all(each.symmetric for each in schemes))


def joined(parts: Sequence[StoredWeight], interleaved: bool = False) -> StoredWeight:
    """One matrix with the outputs of several: in turn, or interleaved one by one."""
    scheme, count = common_scheme([each.scheme for each in parts]), len(parts)
    edges = [sum(each.shape[0] for each in parts[:at]) for at in range(count + 1)]

    @cache
    def check_orders() -> None:
        orders = (part.read(0, 1).order for part in parts)
        if len({None if each is None else each.numpy().tobytes() for each in orders}) > 1:
            raise Unsupported("experts whose gate and up projections have different act-orders")

    def read(start: int, stop: int) -> QuantizedWeight:
        check_orders()
        spans = [(max(start, edges[at]) - edges[at], min(stop, edges[at + 1]) - edges[at]) for at in range(count)]
        spans = [(start // count, -(-stop // count))] * count if interleaved else spans
        pieces = [
            part.read(*span).widened(scheme) for part, span in zip(parts, spans, strict=True) if span[0] < span[1]
        ]

        def join(field: str) -> Tensor:
            tensors = [getattr(each, field) for each in pieces]
            whole = torch.stack(tensors, 1).flatten(0, 1)[start % count :] if interleaved else torch.cat(tensors)
            return whole[: stop - start]

        offsets = None if scheme.symmetric else join("offsets")
        return replace(pieces[0], levels=join("levels"), scales=join("scales"), offsets=offsets)

    return parts[0] if count == 1 else StoredWeight(scheme, (edges[-1], parts[0].shape[1]), read, parts[0].dtype)


def with_outputs(weight: StoredWeight, runs: Sequence[range]) -> StoredWeight:
    def part(run: range) -> StoredWeight:
        shape = len(run), weight.shape[1]
        return replace(weight, shape=shape, read=lambda start, stop: weight.read(run.start + start, run.start + stop))

    return joined(list(map(part, runs)))


def with_inputs(weight: StoredWeight, runs: Sequence[range]) -> StoredWeight:
    """A group that a run cuts through becomes several smaller ones."""
    group = weight.scheme.group and math.gcd(
        weight.scheme.group, *(edge for run in runs for edge in (run.start, run.stop))
    )
    if group and group < SMALLEST_GROUP:
        raise Unsupported(f"groups of {weight.scheme.group} weights, which a rank's share would cut through")
    if weight.read(0, 1).order is not None:
        raise Unsupported("act-order, which mixes the inputs of all ranks in each group")
    scheme, inputs = weight.scheme._replace(group=group), torch.tensor([at for run in runs for at in run])
    groups = inputs[::group] // group if group else slice(None)

    def read(start: int, stop: int) -> QuantizedWeight:
        whole = weight.read(start, stop).widened(scheme)
        offsets = None if whole.offsets is None else whole.offsets[:, groups]
        return replace(whole, levels=whole.levels[:, inputs], scales=whole.scales[:, groups], offsets=offsets)

    return StoredWeight(scheme, (weight.shape[0], len(inputs)), read, weight.dtype)
