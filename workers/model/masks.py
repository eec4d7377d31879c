"""Applies the grammars of a step's requests to its logits."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from workers.engine.sequence import Chunk
from workers.model.grammar import GrammarError, Mask, allows
from workers.model.transfer import upload

NO_TOKEN = "The model gave no chance to any token that the schema or grammar allows."

# [256, 8]: for each byte of a mask, what to add to the logits of its eight tokens.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
BIASES = np.where(_BITS, 0, -np.inf).astype(np.float32)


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
        if self._masks:
            (apply_on_host if logits.is_cpu else apply_on_device)(logits, self._masks)

    def error(self, row: int, token: int) -> str | None:
        """Why the token drawn for this row must not be sent, if it must not."""
        if row in self._masks and not allows(self._masks[row], token):
            return NO_TOKEN
        return self._errors.get(row)


def apply_on_host(logits: Tensor, masks: dict[int, Mask]) -> None:
    """A row at a time, so that its bias stays in the CPU's cache."""
    rows = logits.numpy()
    with np.errstate(invalid="ignore"):  # a row that is not finite fails later
        for row, mask in masks.items():
            rows[row] += BIASES.take(mask, axis=0).ravel()[: rows.shape[1]]


def apply_on_device(logits: Tensor, masks: dict[int, Mask]) -> None:
    """The masks travel as bits, and nothing waits for the device."""
    device = logits.device
    packed = upload(np.stack(list(masks.values())), device).int()  # [masks, bytes]
    bias = F.embedding(packed, upload(BIASES, device)).flatten(1)[:, : logits.shape[1]]
    logits.index_add_(0, upload(list(masks), device, np.int64), bias)
