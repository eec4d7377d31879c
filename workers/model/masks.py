"""Applies the grammars of a step's requests to its logits."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workers.engine.sequence import Chunk
from workers.model.grammar import GrammarError, Mask, allows
from workers.model.transfer import upload

NO_TOKEN = "The model gave no chance to any token that the schema or grammar allows."


class Masks:
    """Make it after the forward pass is queued: the host then works out the masks while a GPU works on the logits."""

    def __init__(self, batch: list[Chunk]) -> None:
        self._masks: dict[int, Mask] = {}  # by row of the logits
        self._errors: dict[int, str] = {}
        row = 0
        for chunk in batch:
            row += len(chunk.scores)
            if chunk.samples and (constraint := chunk.sequence.constraint) is not None:
                try:
                    self._masks.update(enumerate(constraint.masks(chunk.sequence.tokens, chunk.guesses), row))
                except GrammarError as error:
                    self._errors[row] = str(error)
            row += chunk.samples + len(chunk.guesses)

    def apply(self, logits: Tensor) -> None:
        """float32 [R, vocabulary], in place."""
        if not self._masks:
            return
        device, vocabulary = logits.device, logits.shape[1]
        packed = upload(np.stack(list(self._masks.values())), device).int()  # [masks, bytes]
        # On a CPU one row at a time, so that its bias stays in the cache; on a GPU all in a few launches.
        if logits.is_cpu:
            for row, mask in zip(self._masks, packed, strict=True):
                logits[row].add_(F.embedding(mask, _biases(device)).flatten()[:vocabulary])
        else:
            bias = F.embedding(packed, _biases(device)).flatten(1)[:, :vocabulary]
            logits.index_add_(0, upload(list(self._masks), device, np.int64), bias)

    def error(self, row: int, token: int) -> str | None:
        """Why the token drawn for this row must not be sent, if it must not."""
        if row in self._masks and not allows(self._masks[row], token):
            return NO_TOKEN
        return self._errors.get(row)


@cache
def _biases(device: torch.device) -> Tensor:
    """[256, 8]: for each byte of a mask, what to add to the logits of its eight tokens."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -np.inf), device, np.float32)
