"""Linear layers on quantised weights, and what their kernel shares with that of a mixture's experts."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from workers.checkpoint.quantized.weight import table
from workers.model.backends.cuda.kernels import products as kernels
from workers.model.quantized import QuantizedStack


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int

    @property
    def options(self) -> dict[str, Any]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        limit = {} if torch.version.hip else {"maxnreg": 255}  # or ptxas spills a few, to reach a round number
        return sizes | limit | {"num_warps": self.warps, "num_stages": 3, "enable_fp_fusion": True}


# By bytes an element. The first is for a few rows, and narrow so that a layer's outputs keep a whole GPU reading.
TILES = {
    2: (ProductTile(16, 32, 256, 4), ProductTile(64, 64, 64, 4), ProductTile(128, 128, 64, 8)),
    4: (ProductTile(16, 32, 32, 4), ProductTile(32, 64, 32, 8), ProductTile(32, 64, 32, 8)),
}
ENOUGH_PROGRAMS = 128  # to fill a GPU
FEW_ROWS = 16  # are bound by reading the weights, so rounding them to FP8 would gain nothing
FP8_DEPTH, FP8_TILES = 128, 8


def product(stack: QuantizedStack, x: Tensor, bias: Tensor | None) -> Tensor:
    """x: [..., inputs]"""
    _, outputs, inputs = stack.shape
    rows = x.reshape(-1, inputs)
    rows = rows.contiguous() if stack.order is None else rows.index_select(1, stack.order[0])
    count, (narrow, middle, wide) = len(rows), TILES[x.dtype.itemsize]
    fills = count >= wide.rows and triton.cdiv(count, wide.rows) * triton.cdiv(outputs, wide.columns) >= ENOUGH_PROGRAMS
    result = x.new_empty(*x.shape[:-1], outputs)
    with torch.cuda.device_of(x):
        tensors, tile, scheme = operands(stack, rows, narrow if count <= narrow.rows else wide if fills else middle)
        kernels.quantized_product[triton.cdiv(count, tile.rows), triton.cdiv(outputs, tile.columns)](
            *tensors, bias, result, count, INPUTS=inputs, OUTPUTS=outputs, **scheme, **tile.options
        )
    return result


def operands(
    stack: QuantizedStack, x: Tensor, tile: ProductTile
) -> tuple[tuple[Tensor | None, ...], ProductTile, dict[str, Any]]:
    """What a kernel takes: x, its scales, the levels, scales, offsets and table; the tile; and the scheme."""
    scheme, inputs, x_scales = stack.scheme, stack.shape[2], None
    group = scheme.group or triton.next_power_of_2(inputs)
    code = "hardware" if scheme.code == "e4m3" and _has_fp8(x.device) else scheme.code
    suits_fp8 = x.dtype.itemsize == 2 and group >= FP8_DEPTH and scheme.symmetric and stack.order is None
    if code == "hardware" and suits_fp8 and tile.rows > FEW_ROWS:
        x, x_scales = _in_fp8(x)
        tile = tile._replace(depth=FP8_DEPTH)
    levels = stack.levels.view(torch.int8 if scheme.bits == 8 else torch.int32)
    numbers = table(scheme.code, x.device) if code == "iq4" else None
    constants = {"BITS": scheme.bits, "GROUP": group, "CODE": code}
    return (x, x_scales, levels, stack.scales, stack.offsets, numbers), tile, constants


def _in_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    rows, tiles = len(x), triton.cdiv(x.shape[1], FP8_DEPTH)
    rounded, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(rows, tiles, dtype=torch.float32)
    kernels.round_to_fp8[rows, triton.cdiv(tiles, FP8_TILES)](
        x, rounded, scales, INPUTS=x.shape[1], TILES=FP8_TILES, DEPTH=FP8_DEPTH, enable_fp_fusion=True
    )
    return rounded, scales


def _has_fp8(device: torch.device) -> bool:
    """AMD's is another format."""
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)
