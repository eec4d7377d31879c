"""Read the whole numbers and scales out of torchao's weight-only tensors, without importing torchao."""

from typing import Any

import torch
from torch import Tensor

INT4_GROUP = 32  # as in kernels/matmul.h
INT4_BLOCK = 64  # torch shuffles 4-bit weights within blocks of at most this many outputs


def is_int8(weight: Any) -> bool:
    """Symmetric, with one scale an output, and leaving activations alone."""
    return (
        type(weight).__name__ == "Int8Tensor"
        and list(weight.block_size) == [1, weight.shape[1]]
        and weight.act_quant_kwargs is None
        and weight.act_pre_scale is None
        and (weight.zero_point is None or not weight.zero_point.any())
    )


def is_int4(weight: Any) -> bool:
    return (
        type(weight).__name__ == "Int4OpaqueTensor"
        and list(weight.block_size) == [1, INT4_GROUP]
        and weight.qdata.shape == (weight.shape[0], weight.shape[1] // 2)
        and weight.act_mapping_type is None
        and weight.act_pre_scale is None
    )


def read_int8(weight: Any) -> tuple[Tensor, Tensor]:
    """Levels [outputs, inputs] and scales [outputs]. A weight is level * scale."""
    return weight.qdata, weight.scale.float().flatten()


def read_int4(weight: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Levels [outputs, inputs] from -8 to 7, scales and offsets [outputs, groups]: level * scale + offset."""
    outputs, inputs = weight.shape
    halves = torch.stack([weight.qdata & 15, weight.qdata >> 4], dim=-1).view(outputs, inputs).to(torch.int8)
    levels = torch.empty_like(halves)
    whole = outputs - outputs % INT4_BLOCK
    for start, stop, block in ((0, whole, INT4_BLOCK), (whole, outputs, outputs - whole)):
        if start < stop:
            shuffled = halves[start:stop].view(-1, block * inputs)
            levels[start:stop].view_as(shuffled).index_copy_(1, _origins(block, inputs), shuffled)
    scales, offsets = weight.scale_and_zero.float().permute(2, 1, 0).clone()
    return levels - 8, scales, offsets


def _origins(outputs: int, inputs: int) -> Tensor:
    """Which weight each stored half-byte is. That varies by CPU, so have torch pack the digits of the indices."""
    indices = torch.arange(outputs * inputs, dtype=torch.int32).view(outputs, inputs)
    origins = torch.zeros(outputs * inputs, dtype=torch.int64)
    for shift in range(0, (outputs * inputs).bit_length(), 4):
        digits = torch.ops.aten._convert_weight_to_int4pack_for_cpu(indices >> shift & 15, 1)
        origins += torch.stack([digits & 15, digits >> 4], dim=-1).flatten().long() << shift
    return origins
