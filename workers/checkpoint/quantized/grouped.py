"""What the safetensors formats share: scales for groups of any size, zero points and act-order."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from workers.checkpoint.quantized.files import FileTensor
from workers.checkpoint.quantized.weight import (
    PIECE_ROWS,
    SMALLEST_GROUP,
    Code,
    QuantizedWeight,
    Scheme,
    StoredWeight,
    Unsupported,
    spread,
)

Rows = Callable[[slice], Tensor]  # reads some outputs' part of a tensor


def scheme_for(bits: int, group: int | None, symmetric: bool, code: Code = "integer") -> Scheme:
    """`group` is as a file has it: None or -1 for all of an output's inputs, and perhaps no power of two."""
    if not isinstance(bits, int) or not 2 <= bits <= 8:
        raise Unsupported(f"weights of {bits} bits")
    own = group & -group if group and group > 0 else None
    if own and own < SMALLEST_GROUP:
        raise Unsupported(f"groups of {group} weights")
    return Scheme(bits, own, symmetric, code)


def group_size(length: int, groups: int, stated: int | None) -> int:
    """Only the config can tell a size that leaves a short last group. Some layers may have another than it states."""
    if stated and stated > 0 and -(-length // stated) == groups:
        return stated
    if length % groups:
        raise Unsupported(f"{groups} scales for {length} weights")
    return length // groups


def grouped(
    shape: tuple[int, int],
    bits: int,
    group: int,
    levels: Rows,
    scales: Rows,
    zeros: Rows | None = None,
    group_of: FileTensor | None = None,
    code: Code = "integer",
) -> StoredWeight:
    """Values are `(level - zero) * scale`. With act-order, `group_of` has each input's group."""
    inputs = shape[1]
    scheme = scheme_for(bits, group if group < inputs else None, zeros is None, code)

    def repeated(each: Tensor) -> Tensor:
        return spread(each, scheme.group and group // scheme.group, scheme.groups(inputs))

    def read(start: int, stop: int) -> QuantizedWeight:
        rows = slice(start - start % PIECE_ROWS, min(stop + -stop % PIECE_ROWS, shape[0]))  # whole words
        order = _order(group_of, group) if group_of else None
        own, scale = levels(rows)[:, :inputs], scales(rows)
        offsets = zeros and repeated((-zeros(rows).float() * scale).to(scale.dtype))
        own = own if order is None else own.index_select(1, order)
        whole = QuantizedWeight(scheme, scale.dtype, own, repeated(scale), offsets, order)
        return whole.rows(slice(start - rows.start, stop - rows.start))

    return StoredWeight(scheme, shape, read)


@lru_cache(4)
def _order(group_of: FileTensor, group: int) -> Tensor | None:
    groups, order = group_of[...].long().sort(stable=True)
    natural = torch.arange(len(order))
    if not groups.any() or groups[-1] < 0:  # written but never filled in
        return None
    if not torch.equal(groups, natural // group):
        raise Unsupported("an act-order whose groups differ in size")
    return None if torch.equal(order, natural) else order
