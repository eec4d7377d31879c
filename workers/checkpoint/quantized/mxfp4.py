"""MXFP4, as gpt-oss keeps its experts. compressed-tensors keeps its FP4 in the same way."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workers.checkpoint.quantized.files import FileTensor, Tensors, fields, signed
from workers.checkpoint.quantized.fp8 import as_floats
from workers.checkpoint.quantized.grouped import grouped
from workers.checkpoint.quantized.weight import Scheme, StoredWeight


def typical(config: dict[str, Any]) -> Scheme:
    return Scheme(4, 32, symmetric=True, code="e2m1")


def read(tensors: Tensors, config: dict[str, Any]) -> Iterator[tuple[str, list[StoredWeight]]]:
    for name in tensors.owners("_blocks"):
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        yield name, list(map(matrix, blocks.unbind(), scales.unbind()))


def matrix(packed: FileTensor, scales: FileTensor, divisor: float | None = None) -> StoredWeight:
    """packed: [outputs, ...], two numbers a byte. NVFP4's scales are FP8 numbers, with one `divisor` for them all."""
    outputs, inputs = packed.shape[0], 2 * math.prod(packed.shape[1:])
    flat = replace(packed, shape=(outputs, inputs // 2))
    return grouped(
        (outputs, inputs),
        4,
        inputs // scales.shape[1],
        levels=lambda rows: signed(fields(flat[rows], 4), 4),
        # Halved, since the table's numbers are doubled.
        scales=lambda rows: (scales[rows].float() / divisor / 2).half() if divisor else as_floats(scales[rows]) / 2,
        code="e2m1",
    )
