"""FP8, with a scale for each matrix, output or block. compressed-tensors keeps its int8 in the same way."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workers.checkpoint.quantized.files import FileTensor, Tensors
from workers.checkpoint.quantized.grouped import group_size, grouped, scheme_for
from workers.checkpoint.quantized.weight import Code, Scheme, Stored, StoredWeight, Unsupported

CODES: dict[torch.dtype, Code] = {torch.float8_e4m3fn: "e4m3", torch.int8: "integer"}
# Baton's kernels scale activations and the KV cache as they go, so they have no use for calibrated scales.
CALIBRATION = r"(\.|_proj_)(input|output|activation|[qkv]|kv|prob)_(global_scale|scale|scale_ub|zero_point)$"


def typical(config: dict[str, Any]) -> Scheme:
    if config.get("fmt", "e4m3") != "e4m3":
        raise Unsupported(f"numbers of the form {config['fmt']}")
    return scheme_for(8, (config.get("weight_block_size") or [None])[-1], symmetric=True, code="e4m3")


def read(tensors: Tensors, config: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
    tensors.drop(CALIBRATION)
    block = config.get("weight_block_size")
    for suffix in (".weight_scale_inv", ".weight_scale"):  # both are multiplied by, whatever they are called
        for name in tensors.owners(suffix):
            levels, scales = tensors.pop(f"{name}.weight"), tensors.pop(name + suffix)
            yield f"{name}.weight", matrix(levels, scales, block)
    for name in tensors.owners("_scale_inv"):  # all of a layer's experts in one tensor
        levels, scales = tensors.pop(name), tensors.pop(f"{name}_scale_inv")
        if len(levels.shape) != 3 or scales.shape[:1] != levels.shape[:1]:
            raise Unsupported(f"the layout of {name}")
        each = zip(levels.unbind(), scales.unbind(), strict=True)
        yield name, [replace(matrix(*pair, block), transposed=partial(_transposed, *pair, block)) for pair in each]


def matrix(
    levels: FileTensor, scales: FileTensor, block: Sequence[int] | None, zeros: FileTensor | None = None
) -> StoredWeight:
    """`block` has the outputs and inputs that share a scale, if the config states them."""
    if levels.dtype not in CODES or len(levels.shape) != 2:
        raise Unsupported(f"{len(levels.shape)}-dimensional weights of {levels.dtype}")
    outputs, inputs = levels.shape
    down, across = scales.shape if len(scales.shape) == 2 else (math.prod(scales.shape), 1)
    height, width = map(group_size, levels.shape, (down, across), block or (None, None))

    def of_rows(tensor: FileTensor, rows: slice) -> Tensor:
        return as_floats(replace(tensor, shape=(down, across))[torch.arange(rows.start, rows.stop) // height])

    return grouped(
        (outputs, inputs),
        8,
        width,
        levels=lambda rows: levels[rows].view(torch.int8),
        scales=lambda rows: of_rows(scales, rows),
        zeros=(lambda rows: of_rows(zeros, rows)) if zeros and zeros[...].float().any() else None,
        code=CODES[levels.dtype],
    )


def _transposed(levels: FileTensor, scales: FileTensor, block: Sequence[int] | None) -> StoredWeight:
    """As `matrix`, for levels [inputs, outputs]."""
    inputs, outputs = levels.shape
    scales = scales if len(scales.shape) == 2 else replace(scales, shape=(1, math.prod(scales.shape)))
    width, height = map(group_size, levels.shape, scales.shape, block or (None, None))
    return grouped(
        (outputs, inputs),
        8,
        width,
        levels=lambda rows: levels[:, rows].view(torch.int8).T.contiguous(),
        scales=lambda rows: as_floats(scales[:, torch.arange(rows.start, rows.stop) // height].T.contiguous()),
        code=CODES[levels.dtype],
    )


def as_floats(scales: Tensor) -> Tensor:
    """A byte that is a scale is only an exponent."""
    is_exponent = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    return scales.view(torch.float8_e8m0fnu).to(torch.bfloat16) if is_exponent else scales
