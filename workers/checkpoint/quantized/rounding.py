"""Rounds a matrix to a scheme, as torchao does a linear layer's. That keeps int4 in an order of each device's own."""

import torch
from torch import Tensor

from workers.checkpoint.quantized.weight import QuantizedWeight, Scheme


def round_to(scheme: Scheme, matrix: Tensor) -> QuantizedWeight:
    """matrix: [outputs, inputs]. The scales and offsets get its dtype."""
    groups = matrix.float().unflatten(1, (-1, scheme.group or matrix.shape[1]))
    half = 2 ** (scheme.bits - 1)
    low, high = (-groups.abs().amax(2), groups.abs().amax(2)) if scheme.symmetric else groups.aminmax(dim=2)
    scales = ((high - low) / (2 * half - 1)).clamp(min=torch.finfo(matrix.dtype).tiny).to(matrix.dtype)
    offsets = None if scheme.symmetric else (low + half * scales.float()).to(matrix.dtype)
    centred = groups if offsets is None else groups - offsets[..., None]
    levels = (centred * scales[..., None].float().reciprocal()).round().clamp(-half, half - 1)
    return QuantizedWeight(scheme, matrix.dtype, levels.flatten(1).to(torch.int8), scales, offsets)
