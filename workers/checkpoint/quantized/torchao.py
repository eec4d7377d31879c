"""The reader of torchao's weight-only tensors."""

from typing import Any

import torch
from torch import Tensor

from workers.checkpoint.quantized.weight import INT8, QuantizedWeight, Scheme

INT4_BLOCK = 64  # torch shuffles 4-bit weights within blocks of at most this many outputs


def scheme_of(weight: Any) -> Scheme | None:
    """None too for a tensor that also quantises or scales its activations."""
    if not type(weight).__module__.startswith("torchao."):  # torchao is optional, and slow to import
        return None
    from torchao.prototype.quantization.int4 import Int4OpaqueTensor
    from torchao.quantization import Int8Tensor

    if not isinstance(weight, Int8Tensor | Int4OpaqueTensor) or weight.ndim != 2 or weight.act_pre_scale is not None:
        return None
    (outputs, inputs), (rows, group) = weight.shape, weight.block_size
    if isinstance(weight, Int8Tensor):
        symmetric = weight.zero_point is None or not weight.zero_point.any()
        return INT8 if (rows, group) == (1, inputs) and symmetric and weight.act_quant_kwargs is None else None
    suits = group & (group - 1) == 0 and weight.qdata.shape == (outputs, inputs // 2)
    return Scheme(4, group, symmetric=False) if rows == 1 and suits and weight.act_mapping_type is None else None


def read(weight: Any) -> QuantizedWeight:
    scheme = scheme_of(weight)
    assert scheme is not None
    if scheme.bits == 8:
        return QuantizedWeight(scheme, weight.dtype, weight.qdata, weight.scale.reshape(-1, 1))
    outputs, inputs = weight.shape
    halves = torch.stack([weight.qdata & 15, weight.qdata >> 4], dim=-1).view(outputs, inputs).to(torch.int8)
    levels = torch.empty_like(halves)
    whole = outputs - outputs % INT4_BLOCK
    for start, stop, block in ((0, whole, INT4_BLOCK), (whole, outputs, outputs - whole)):
        if start < stop:
            shuffled = halves[start:stop].view(-1, block * inputs)
            levels[start:stop].view_as(shuffled).index_copy_(1, _origins(block, inputs), shuffled)
    scales, offsets = weight.scale_and_zero.permute(2, 1, 0).clone()
    return QuantizedWeight(scheme, weight.dtype, levels - 8, scales, offsets)


def _origins(outputs: int, inputs: int) -> Tensor:
    """Which weight each stored half-byte is. That varies by CPU, so have torch pack the digits of the indices."""
    indices = torch.arange(outputs * inputs, dtype=torch.int32).view(outputs, inputs)
    origins = torch.zeros(outputs * inputs, dtype=torch.int64)
    for shift in range(0, (outputs * inputs).bit_length(), 4):
        digits = torch.ops.aten._convert_weight_to_int4pack_for_cpu(indices >> shift & 15, 1)
        origins += torch.stack([digits & 15, digits >> 4], dim=-1).flatten().long() << shift
    return origins
