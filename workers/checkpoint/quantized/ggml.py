"""GGUF's quantised types. Each cuts a row into blocks of 32 or 256 weights, which carry their own scales."""

from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from workers.checkpoint.quantized.files import FileTensor, fields, signed
from workers.checkpoint.quantized.fp8 import as_floats
from workers.checkpoint.quantized.weight import QuantizedWeight, Scheme, StoredWeight

# For blocks [count, bytes]: numbers from 0 up, the scales, and any value of the number 0.
Parts = tuple[Tensor, Tensor, Tensor | None]


def _cut(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold as many numbers in their lowest bits, then the next so many in the bits above."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _half(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16).float()


def _q8_0(blocks: Tensor) -> Parts:
    return blocks[:, 2:] + 128, _half(blocks[:, :2]), None


def _q4_0(blocks: Tensor) -> Parts:
    return _cut(blocks[:, -16:], 4, 16), _half(blocks[:, :2]), None


def _q4_1(blocks: Tensor) -> Parts:
    return *_q4_0(blocks)[:2], _half(blocks[:, 2:4])


def _q5_0(blocks: Tensor) -> Parts:
    low, scales, _ = _q4_0(blocks)
    return low | fields(blocks[:, -20:-16], 1) << 4, scales, None


def _q5_1(blocks: Tensor) -> Parts:
    return *_q5_0(blocks)[:2], _half(blocks[:, 2:4])


def _mxfp4(blocks: Tensor) -> Parts:
    return _cut(blocks[:, 1:], 4, 16), as_floats(blocks[:, :1]) / 2, None


def _iq4_xs(blocks: Tensor) -> Parts:
    scale, high, low, numbers = blocks.split([2, 2, 4, 128], 1)
    return _cut(numbers, 4, 16), _half(scale) * signed(fields(low, 4) | fields(high, 2) << 4, 6), None


def _q2_k(blocks: Tensor) -> Parts:
    both, numbers, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    return _cut(numbers, 2, 32), _half(scale) * (both & 15), -_half(minimum) * (both >> 4)


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_scales, high_scales, scale = blocks.split([32, 64, 8, 4, 2], 1)
    scales = signed(_cut(low_scales, 4, 8) | _cut(high_scales, 2, 4) << 4, 6)
    return _cut(low, 2, 32) | _cut(high, 1, 32) << 2, _half(scale) * scales, None


def _q4_k(blocks: Tensor) -> Parts:
    """Eight scales and eight minimums of 6 bits. The last four of each have their top bits in the first four's."""
    scale, minimum, scales, minimums, last = blocks[:, :16].split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([scales & 63, last & 15 | scales >> 6 << 4], 1)
    minimums = torch.cat([minimums & 63, last >> 4 | minimums >> 6 << 4], 1)
    return _cut(blocks[:, -128:], 4, 32), _half(scale) * scales, -_half(minimum) * minimums


def _q5_k(blocks: Tensor) -> Parts:
    low, scales, minimums = _q4_k(blocks)
    return low | _cut(blocks[:, 16:48], 1, 32) << 4, scales, minimums


def _q6_k(blocks: Tensor) -> Parts:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], 1)
    return _cut(low, 4, 64) | _cut(high, 2, 32) << 4, _half(scale) * scales.view(torch.int8), None


TYPES: dict[str, tuple[Scheme, Callable[[Tensor], Parts]]] = {
    "Q8_0": (Scheme(8, 32, True), _q8_0),
    "Q4_0": (Scheme(4, 32, True), _q4_0),
    "Q4_1": (Scheme(4, 32, False), _q4_1),
    "Q5_0": (Scheme(5, 32, True), _q5_0),
    "Q5_1": (Scheme(5, 32, False), _q5_1),
    "Q2_K": (Scheme(2, 16, False), _q2_k),
    "Q3_K": (Scheme(3, 16, True), _q3_k),
    "Q4_K": (Scheme(4, 32, False), _q4_k),
    "Q5_K": (Scheme(5, 32, False), _q5_k),
    "Q6_K": (Scheme(6, 16, True), _q6_k),
    "IQ4_NL": (Scheme(4, 32, True, "iq4"), _q4_0),
    "IQ4_XS": (Scheme(4, 32, True, "iq4"), _iq4_xs),
    "MXFP4": (Scheme(4, 32, True, "e2m1"), _mxfp4),
}
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def matrix(kind: str, data: FileTensor, rows: Tensor | None = None, order: Tensor | None = None) -> StoredWeight:
    """data: [outputs, bytes]. `rows` has the row that holds each output, and `order` the input of each column."""
    (scheme, parts), (weights, size) = TYPES[kind], GGML_QUANT_SIZES[GGMLQuantizationType[kind]]

    def read(start: int, stop: int) -> QuantizedWeight:
        numbers, scales, least = parts(data[slice(start, stop) if rows is None else rows[start:stop]].view(-1, size))
        # A K-quant's scale is a product, which 16 bits round by a two-thousandth at most.
        dtype, count = torch.bfloat16 if scheme.code == "e2m1" else torch.float16, stop - start
        offsets = None if least is None else (least + scales * (1 << scheme.bits - 1)).to(dtype).reshape(count, -1)
        levels = signed(numbers, scheme.bits).reshape(count, -1)
        return QuantizedWeight(scheme, dtype, levels, scales.to(dtype).reshape(count, -1), offsets, order)

    return StoredWeight(scheme, (data.shape[0], data.shape[1] // size * weights), read)
