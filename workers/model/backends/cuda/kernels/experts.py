"""The grouped product of a mixture's experts. A pair is one token with one of the experts that it chose."""

import triton
import triton.language as tl

from workers.model.backends.cuda.kernels.attention import find_tile
from workers.model.backends.cuda.kernels.products import quantized_tile


@triton.jit
def grouped_product(
    x,  # [T, inputs] for the first product, and [pairs, inputs] by expert for the second
    x_scales,
    weight,  # [experts, outputs, inputs], with any strides, or the levels of a `QuantizedStack`
    scales,  # of that stack, like the next three; or None
    offsets,
    table,
    inputs,  # its `order`
    bias,  # [experts, outputs], or None
    shares,  # [pairs]: the router's weights for the second product, and None for the first
    result,  # [pairs, outputs]: by expert after the first product, and by token after the second
    chosen,  # [pairs]: each pair's expert, sorted
    order,  # [pairs]: and where that pair was before the sort
    starts,  # [experts + 1]: where each expert's pairs begin
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    BY_PAIR: tl.constexpr,  # a program for each pair, of which those that begin a tile work: fewer, for few tokens
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr = 0,
    GROUP: tl.constexpr = 0,
    CODE: tl.constexpr = "",
):
    """One tile of one expert's rows, times some of its outputs. Grid: [pairs or tiles, column tiles]."""
    if BY_PAIR:
        expert = tl.load(chosen + tl.program_id(0)).to(tl.int32)
        first = tl.program_id(0)
        if (first - tl.load(starts + expert)) % ROWS != 0:
            return
    else:
        expert, tile = find_tile(starts, EXPERTS, tl.program_id(0), 1, ROWS)
        first = tl.load(starts + expert) + tile * ROWS
    stop = tl.load(starts + expert + 1)
    if first >= stop:
        return

    row = first + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pair = tl.load(order + row, row < stop, other=0)
    if shares is None:
        source, target = pair // TOP_K, row.to(tl.int64)
    else:
        source, target = row.to(tl.int64), pair
    output = tl.cast(expert, tl.int64) * OUTPUTS + column  # among all the experts'
    is_row, is_column = row < stop, column < OUTPUTS
    if scales is not None:
        if inputs is not None:
            inputs += expert * INPUTS
        total = quantized_tile(
            x, x_scales, weight, scales, offsets, inputs, table, source, is_row, output, is_column,
            INPUTS, BITS, GROUP, CODE, ROWS, COLUMNS, DEPTH,
        )  # fmt: skip
    else:
        matrix = weight + tl.cast(expert, tl.int64) * (INPUTS * OUTPUTS) + column[None, :] * OUTPUT_STRIDE
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, INPUTS, DEPTH):
            depth = at + tl.arange(0, DEPTH)
            within = depth < INPUTS
            left = tl.load(x + source[:, None] * INPUTS + depth[None, :], is_row[:, None] & within[None, :], other=0.0)
            right = tl.load(matrix + depth[:, None] * INPUT_STRIDE, within[:, None] & is_column[None, :], other=0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + output, is_column, other=0.0).to(tl.float32)[None, :]
    if shares is not None:
        total *= tl.load(shares + pair).to(tl.float32)[:, None]
    tl.store(result + target[:, None] * OUTPUTS + column[None, :], total, is_row[:, None] & is_column[None, :])
