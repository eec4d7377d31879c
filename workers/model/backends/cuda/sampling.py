"""Sampling on a GPU in two launches, with the penalties and the random numbers made there."""

import struct
from array import array

import numpy as np
import torch
import triton
from torch import Tensor

from workers.model.backends.cuda.kernels import sampling as kernels
from workers.model.sampling.penalties import SampleRow
from workers.model.sampling.sampler import BLOCK, GREEDY_BELOW, Sampler
from workers.model.transfer import upload
from workers.protocol.messages import GenerateRequest

SETTINGS = struct.Struct("8f2Q")
PLACE = struct.Struct("5q")
TILE = 8  # blocks of the vocabulary that a program reads at once


class TritonSampler(Sampler):
    """The plain sampler's tokens, near ties aside."""

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[int, tuple[GenerateRequest, bytes]] = {}  # by slot, so that each request is read once

    def sample(self, logits: Tensor, rows: list[SampleRow]) -> Tensor:
        (count, vocabulary), device = logits.shape, logits.device
        logits = self.bias(logits, rows)
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        packed, places, drafts = bytearray(), bytearray(), list[int]()
        for row in rows:
            if (known := self._packed.get(row.slot)) is None or known[0] is not row.request:
                known = self._packed[row.slot] = row.request, _pack(row.request, vocabulary)
            packed += known[1]
            places += PLACE.pack(row.position, row.slot, row.kept, 5 * count + len(drafts), len(row.drafts))
            drafts += row.drafts
        settings = upload(np.frombuffer(packed, np.float32), device)
        places_there = upload(np.frombuffer(places + array("q", drafts), np.int64), device)

        blocks = -(-vocabulary // BLOCK)
        scores, shortlists = (logits.new_empty((count, blocks * BLOCK), dtype=torch.float32) for _ in range(2))
        peaks, masses = (logits.new_empty((count, blocks), dtype=torch.float32) for _ in range(2))
        tokens = logits.new_empty(count, dtype=torch.int64)
        shape = {"VOCABULARY": vocabulary, "BLOCKS": blocks, "BLOCK": BLOCK, "TILE": TILE, "GREEDY_BELOW": GREEDY_BELOW}
        with torch.cuda.device_of(logits), self.penalties.lock:
            counts = self.penalties.update(logits, rows)
            kernels.score[count, -(-blocks // TILE)](
                *(logits, counts, settings, places_there, scores, peaks, masses, logits.stride(0)),
                **shape,
                enable_fp_fusion=False,  # so that the penalties round as torch's do
            )
            kernels.draw[(count,)](
                *(
                    scores,
                    peaks,
                    masses,
                    counts,
                    settings,
                    settings.view(torch.uint64),
                    places_there,
                    shortlists,
                    tokens,
                ),
                **shape,
                PADDED_BLOCKS=triton.next_power_of_2(blocks),
                num_warps=8,
                **({} if torch.version.hip else {"maxnreg": 128}),  # or ptxas spills a little to save registers
                enable_fp_fusion=False,
            )
        return tokens


def _pack(request: GenerateRequest, vocabulary: int) -> bytes:
    sampling = request.sampling
    top_k = sampling.top_k if 0 < sampling.top_k < vocabulary else 0
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty, sampling.penalised
    cut_offs = sampling.temperature, top_k, sampling.top_p, sampling.min_p
    return SETTINGS.pack(*cut_offs, *penalties, sampling.seed % 2**64, request.choice)
