"""The `draw` stage of `workers.model.sampling.sampler` by a native kernel: the same token, near ties aside."""

from ctypes import c_int64

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.model.backends.cpu.abi import pointer
from workers.model.backends.cpu.build import library
from workers.model.sampling.sampler import BLOCK, GREEDY_BELOW
from workers.protocol.messages import Sampling


def draw(logits: Tensor, samplings: list[Sampling], noise: NDArray[np.float32]) -> Tensor:
    """float32 [R, vocabulary] and noise [R, blocks + BLOCK] -> int64 [R]. Leaves the logits as they are."""
    rows, vocabulary = logits.shape
    blocks = -(-vocabulary // BLOCK)
    if logits.dtype != torch.float32 or not logits.is_cpu or not vocabulary:
        raise ValueError(f"expected float32 logits on the CPU, got {logits.dtype} {tuple(logits.shape)}")
    if len(samplings) != rows or noise.shape != (rows, blocks + BLOCK):
        raise ValueError(f"{len(samplings)} samplings and noise of {noise.shape} do not fit {tuple(logits.shape)}")
    settings = logits.new_tensor([_settings(each, vocabulary) for each in samplings])
    race = torch.from_numpy(np.ascontiguousarray(noise, dtype=np.float32))
    logits, threads = logits.contiguous(), torch.get_num_threads()
    scratch = logits.new_empty((threads, 2, blocks * BLOCK))
    out = logits.new_empty(rows, dtype=torch.int64)
    sizes = (c_int64(rows), c_int64(vocabulary))
    library().baton_draw(pointer(logits), *sizes, *map(pointer, (settings, race, scratch, out)), threads)
    return out


def _settings(sampling: Sampling, vocabulary: int) -> tuple[float, float, float, float]:
    temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0
    return temperature, sampling.top_k if 0 < sampling.top_k < vocabulary else 0, sampling.top_p, sampling.min_p
