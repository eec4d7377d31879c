"""The one description of a quantised weight. Each format has a reader into it, and every back end runs it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Code = Literal["integer", "e4m3", "e2m1", "iq4"]

# What a 4-bit level stands for, from -8 up. FP4's values are doubled, to make them whole.
TABLES: dict[Code, tuple[int, ...]] = {
    "e2m1": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}
SMALLEST_GROUP = 16
PIECE_WEIGHTS = 1 << 19  # unpacked at once, which bounds the memory that loading takes
PIECE_ROWS = 64  # a piece has a multiple, so that it ends where a word of a file and a panel of a kernel do


class Unsupported(Exception):
    """Baton has no reader for this. The message names it."""


class Scheme(NamedTuple):
    """What a kernel must know of a weight."""

    bits: int  # 1 to 8
    group: int | None  # the inputs that share a scale, a power of two from 16 up; None for all of an output's
    symmetric: bool  # it has no offsets
    code: Code = "integer"  # a level is itself, the bits of an FP8 number, or a place in one of `TABLES`

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group or inputs))

    def nbytes(self, outputs: int, inputs: int) -> int:
        """With scales of 16 bits."""
        return outputs * (inputs * self.bits // 8 + self.groups(inputs) * (2 if self.symmetric else 4))


INT8 = Scheme(8, None, symmetric=True)
INT4 = Scheme(4, 32, symmetric=False)  # torchao's usual 128 doesn't divide the width of many small models


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix whose values are `level * scale + offset`."""

    scheme: Scheme
    dtype: torch.dtype  # that its layer computes in
    levels: Tensor  # int8 [outputs, inputs], signed
    scales: Tensor  # [outputs, groups], of any float type. The last group may be short
    offsets: Tensor | None = None  # as the scales
    order: Tensor | None = None  # [inputs]: the input that each column multiplies, if groups aren't of neighbours

    @property
    def shape(self) -> torch.Size:
        return self.levels.shape

    def pieces(self) -> Iterator[tuple[int, "QuantizedWeight"]]:
        yield 0, self

    def rows(self, index: slice) -> "QuantizedWeight":
        offsets = None if self.offsets is None else self.offsets[index]
        return replace(self, levels=self.levels[index], scales=self.scales[index], offsets=offsets)

    def numbers(self) -> Tensor:
        """What the levels stand for, before their scales."""
        if self.scheme.code == "integer":
            return self.levels
        if self.scheme.code == "e4m3":
            return self.levels.view(torch.float8_e4m3fn)
        return table(self.scheme.code, self.levels.device)[self.levels.int() + 8]

    def values(self) -> Tensor:
        """float32 [outputs, inputs]"""
        inputs = self.shape[1]
        values = self.numbers().float() * spread(self.scales.float(), self.scheme.group, inputs)
        if self.offsets is not None:
            values += spread(self.offsets.float(), self.scheme.group, inputs)
        return values if self.order is None else torch.empty_like(values).index_copy_(1, self.order.long(), values)

    def widened(self, scheme: Scheme) -> "QuantizedWeight":
        """The same values in a scheme with more bits, smaller groups, or offsets."""
        if scheme == self.scheme:
            return self
        repeats = self.scheme.group and scheme.group and self.scheme.group // scheme.group
        scales, offsets = (
            spread(each, repeats, scheme.groups(self.shape[1]))
            for each in (self.scales, torch.zeros_like(self.scales) if self.offsets is None else self.offsets)
        )
        levels = self.levels if scheme.code == self.scheme.code else self.numbers()
        return replace(self, scheme=scheme, levels=levels, scales=scales, offsets=None if scheme.symmetric else offsets)


@dataclass(frozen=True)
class StoredWeight:
    """A quantised matrix that is still in its file."""

    scheme: Scheme
    shape: tuple[int, int]
    read: Callable[[int, int], QuantizedWeight]  # the outputs from the first number up to the second
    dtype: torch.dtype = torch.float32  # that its layer is to compute in
    transposed: Callable[[], "StoredWeight"] | None = None  # where a format doesn't say which way round it is

    def pieces(self) -> Iterator[tuple[int, QuantizedWeight]]:
        """A few outputs at a time, each lot with the number of its first."""
        outputs, inputs = self.shape
        rows = PIECE_ROWS * max(1, PIECE_WEIGHTS // (PIECE_ROWS * inputs))
        for start in range(0, outputs, rows):
            yield start, replace(self.read(start, min(start + rows, outputs)), dtype=self.dtype)

    def values(self) -> Tensor:
        return torch.cat([piece.values() for _, piece in self.pieces()])


class Lazy(Protocol):
    """A tensor that is read or worked out only when it is indexed, as `transformers` does on loading."""

    def __getitem__(self, index: Any) -> Tensor: ...


@dataclass(frozen=True)
class Computed:
    make: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.make()[index]


Weight = QuantizedWeight | StoredWeight
Stored = StoredWeight | list[StoredWeight]  # a list has each expert's
Entries = dict[str, Lazy | Stored]  # all of a checkpoint


def spread(scales: Tensor, times: int | None, width: int) -> Tensor:
    """[rows, few] -> [rows, width], with each column `times` over; or with None, the only one throughout."""
    return scales.expand(-1, width) if times is None else scales.repeat_interleave(times, 1)[:, :width]


@cache  # a CUDA graph can't hold a copy from the host
def table(code: Code, device: torch.device) -> Tensor:
    return torch.tensor(TABLES[code], dtype=torch.int8, device=device)
