"""A KV cache in 8 bits, as the plain back end and Triton's lay it out.

Each key and each value of each head is rounded by itself, to whole multiples of its largest number over 127. So what
is stored depends on no other token. A latent's two parts differ in size, and each gets a scale.
A page holds its slots' levels, [page size, head size], and then their float32 scales, [parts, page size].
"""

import torch
from torch import Tensor

from workers.model.cache import head_size

LEAST = 2.0**-100  # stands in for the largest number of a vector of zeros


def write(pool: Tensor, slots: Tensor, new: Tensor, rank: int | None) -> None:
    """pool: [KV heads, pages, page size, bytes], a cache's keys or its values. new: [T, KV heads, head size]."""
    levels, scales = _views(pool, rank)
    pages, offsets = slots // pool.shape[2], slots % pool.shape[2]
    for index, part in enumerate(_parts(levels.shape[3], rank)):
        numbers = new[..., part].float().transpose(0, 1)
        scale = numbers.abs().amax(-1).clamp(min=LEAST) / 127
        levels[..., part][:, pages, offsets] = (numbers / scale[..., None]).round().to(torch.int8)
        scales[:, :, index][:, pages, offsets] = scale


def read(pool: Tensor, slots: Tensor, rank: int | None, dtype: torch.dtype) -> Tensor:
    """[B, K] slots -> [B, KV heads, K, head size]."""
    levels, scales = _views(pool, rank)
    pages, offsets = slots // pool.shape[2], slots % pool.shape[2]
    numbers = levels[:, pages, offsets].float()
    for index, part in enumerate(_parts(levels.shape[3], rank)):
        numbers[..., part] *= scales[:, :, index][:, pages, offsets, None]
    return numbers.to(dtype).transpose(0, 1)


def _views(pool: Tensor, rank: int | None) -> tuple[Tensor, Tensor]:
    """The levels, [KV heads, pages, page size, head size], and the scales, [KV heads, pages, parts, page size]."""
    page_size, size = pool.shape[2], head_size(pool, rank)
    levels, scales = pool.flatten(2).tensor_split([page_size * size], 2)
    return levels.unflatten(2, (page_size, size)), scales.view(torch.float32).unflatten(2, (-1, page_size))


def _parts(size: int, rank: int | None) -> list[slice]:
    return [slice(rank), slice(rank, size)] if rank and rank < size else [slice(size)]
