"""Quantised weights as any device holds them, with products in plain torch. A back end may bring better ones."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from workers.checkpoint.quantized import QuantizedWeight, Scheme, StoredWeight, Weight, round_to
from workers.checkpoint.quantized.reshaping import common_scheme

STEP = 32  # rows are padded to a multiple of this many inputs, so that each plane is whole words
UNPACKED = 1 << 24  # the most weights that a plain product widens at once


class Stack(nn.Module):
    """Several matrices of one shape, which is [count, outputs, inputs]."""

    shape: tuple[int, int, int]

    def forward(self, x: Tensor, starts: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]. Matrix i has rows starts[i] to starts[i + 1] - 1."""
        raise NotImplementedError


class QuantizedStack(Stack):
    """`levels` has a row of bytes for each output. With 8 bits those are its levels.

    With fewer, each level is made unsigned by adding half its range, and cut into planes of 4, 2 and 1 bits, the
    lowest bits first. A row holds one plane after the other, and a byte has its first input in its lowest bits.
    """

    offsets: Tensor | None
    order: Tensor | None

    def __init__(self, matrices: Sequence[Weight], device: torch.device) -> None:
        super().__init__()
        count, (outputs, inputs) = len(matrices), matrices[0].shape
        self.shape, self.dtype = (count, outputs, inputs), matrices[0].dtype
        self.scheme = scheme = common_scheme([each.scheme for each in matrices])
        levels = torch.empty(
            count, outputs, -(-inputs // STEP) * STEP * scheme.bits // 8, dtype=torch.uint8, device=device
        )
        self.levels = nn.Parameter(levels, requires_grad=False)
        for name in ("scales", "offsets", "order"):
            self.register_buffer(name, None)
        for index, matrix in enumerate(matrices):
            for start, piece in matrix.pieces():
                self._write(index, slice(start, start + piece.shape[0]), piece.widened(scheme))

    @classmethod
    def rounded(cls, matrices: Tensor, scheme: Scheme, device: torch.device) -> "QuantizedStack":
        """`device` never holds more than one matrix at full size."""

        def stored(matrix: Tensor) -> StoredWeight:
            shape = matrix.shape[0], matrix.shape[1]
            return StoredWeight(
                scheme, shape, lambda *rows: round_to(scheme, matrix[slice(*rows)].to(device)), matrix.dtype
            )

        return cls(list(map(stored, matrices.detach())), device)

    def _write(self, index: int, rows: slice, piece: QuantizedWeight) -> None:
        (count, outputs, inputs), device = self.shape, self.levels.device
        if self.scales is None:
            self.scales: Tensor = torch.empty(
                count, outputs, piece.scales.shape[1], dtype=piece.scales.dtype, device=device
            )
            self.offsets = None if self.scheme.symmetric else torch.empty_like(self.scales)
        self.levels.data[index, rows] = _to_planes(piece.levels.to(device), self.scheme.bits)
        self.scales[index, rows] = piece.scales.to(device)
        if self.offsets is not None and piece.offsets is not None:
            self.offsets[index, rows] = piece.offsets.to(device)
        if piece.order is not None and not rows.start:
            if self.order is None:
                self.order = torch.arange(inputs, dtype=torch.int32, device=device).repeat(count, 1)
            self.order[index] = piece.order.to(device)

    def matrix(self, index: int, rows: slice | Tensor = slice(None)) -> QuantizedWeight:
        levels = _from_planes(self.levels[index][rows], self.scheme.bits)[:, : self.shape[2]]
        offsets = None if self.offsets is None else self.offsets[index][rows]
        order = None if self.order is None else self.order[index]
        return QuantizedWeight(self.scheme, self.dtype, levels, self.scales[index][rows], offsets, order)

    def multiply(self, index: int, x: Tensor) -> Tensor:
        _, outputs, inputs = self.shape
        rows = max(1, UNPACKED // inputs)
        parts = (self.matrix(index, slice(at, at + rows)).values().to(x.dtype) for at in range(0, outputs, rows))
        return torch.cat([F.linear(x, part) for part in parts], -1)

    def forward(self, x: Tensor, starts: Tensor) -> Tensor:
        result = x.new_empty(len(x), self.shape[1])
        for index, (start, stop) in enumerate(pairwise(starts.tolist())):
            if start < stop:
                result[start:stop] = self.multiply(index, x[start:stop])
        return result


Product = Callable[[QuantizedStack, Tensor, Tensor | None], Tensor]  # of a stack of one, some rows and a bias


def plain_product(stack: QuantizedStack, x: Tensor, bias: Tensor | None) -> Tensor:
    result = stack.multiply(0, x)
    return result if bias is None else result + bias


class QuantizedLinear(nn.Module):
    """Replaces `nn.Linear`, or with `transposed` GPT-2's `Conv1D`."""

    def __init__(self, weight: Weight, bias: Tensor | None, device: torch.device, transposed: bool = False) -> None:
        super().__init__()
        self.stack, self.bias, self.transposed = QuantizedStack([weight], device), bias, transposed
        self.out_features, self.in_features = self.outputs, self.inputs = weight.shape
        self.dtype = weight.dtype
        self.product: Product = plain_product

    @property
    def device(self) -> torch.device:
        return self.stack.levels.device

    @property
    def weight(self) -> Tensor:
        return LazyWeight(self, self.transposed)

    def unpack(self, outputs: Tensor) -> Tensor:
        return self.stack.matrix(0, outputs.flatten()).values().view(*outputs.shape, -1)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(self.stack, x, self.bias)


class HalfInt8Linear(nn.Linear):
    """torchao multiplies by the whole numbers and scales afterwards. In float16 that product overflows."""

    def forward(self, input: Tensor) -> Tensor:
        weight: Any = self.weight
        return nn.functional.linear(input, weight.qdata.to(input.dtype).mul_(weight.scale), self.bias)


class Matrix(Protocol):
    """Packed weights, in whatever way."""

    outputs: int
    inputs: int
    dtype: torch.dtype

    @property
    def device(self) -> torch.device: ...

    def unpack(self, outputs: Tensor) -> Tensor:
        """Some outputs' weights: [...] -> float32 [..., inputs]"""


class LazyWeight(Tensor):
    """For code that looks at a packed layer's `weight`. Its shape and dtype are free, and an embedding unpacks only
    the rows that it looks up. Any other use of its values unpacks them all."""

    matrix: Matrix
    transposed: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, matrix: Matrix, transposed: bool = False) -> "LazyWeight":
        shape = (matrix.inputs, matrix.outputs) if transposed else (matrix.outputs, matrix.inputs)
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(cls, shape, dtype=matrix.dtype, device=matrix.device)
        weight.matrix, weight.transposed = matrix, transposed
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.embedding.default and not args[0].transposed:
            return args[0].matrix.unpack(args[1]).to(args[0].dtype)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _values(self) -> Tensor:
        values = self.matrix.unpack(torch.arange(self.matrix.outputs, device=self.device)).to(self.dtype)
        return values.T.contiguous() if self.transposed else values


def planes(bits: int) -> list[int]:
    """Their widths."""
    return [width for width in (8, 4, 2, 1) if bits & width]


def _to_planes(levels: Tensor, bits: int) -> Tensor:
    padded = F.pad(levels, (0, -levels.shape[1] % STEP))
    if bits == 8:
        return padded.view(torch.uint8)
    rest, packed = (padded + (1 << bits - 1)).view(torch.uint8), []
    for width in planes(bits):
        fields = (rest & (1 << width) - 1).unflatten(1, (-1, 8 // width))
        packed.append(
            (fields << torch.arange(0, 8, width, dtype=torch.uint8, device=rest.device)).sum(2, dtype=torch.uint8)
        )
        rest = rest >> width
    return torch.cat(packed, 1)


def _from_planes(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed.view(torch.int8)
    inputs, low, parts = packed.shape[1] * 8 // bits, 0, []
    for width in planes(bits):
        plane = packed[:, inputs * low // 8 : inputs * (low + width) // 8, None]
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=packed.device)
        parts.append((plane >> shifts & (1 << width) - 1).flatten(1) << low)
        low += width
    return sum(parts[1:], parts[0]).view(torch.int8) - (1 << bits - 1)
