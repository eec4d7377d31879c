"""Applies the grammars of a step's requests to its logits."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from workers.engine.step import Work
from workers.model.sampling.grammar import GrammarError, Mask, allows
from workers.model.transfer import upload

NO_TOKEN = "The model gave no chance to any token that the schema or grammar allows."

# [256, 8]: for each byte of a mask, what to add to the logits of its eight tokens.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
BIASES = np.where(_BITS, 0, -np.inf).astype(np.float32)


class Masks:
    """A step's masks. Made after the forward pass is queued, the host works them out while a GPU computes."""

    def __init__(self, work: list[Work]) -> None:
        self._masks: dict[int, Mask] = {}  # by row of the logits
        self._errors: dict[int, str] = {}
        row = 0
        for slot, entry in work if any(slot.constraint for slot, _ in work) else ():
            row += len(entry.scored)
            if entry.sampled and slot.constraint is not None:
                try:
                    self._masks.update(enumerate(slot.constraint.masks(slot.tokens, entry.drafts), row))
                except GrammarError as error:
                    self._errors[row] = str(error)
            row += len(entry.sampled)

    def apply(self, logits: Tensor) -> Tensor:
        return apply_masks(logits, self._masks)

    def errors(self, tokens: list[int]) -> dict[int, str]:
        """The rows whose tokens must not be sent, and why."""
        return self._errors | {row: NO_TOKEN for row, mask in self._masks.items() if not allows(mask, tokens[row])}


def apply_masks(logits: Tensor, masks: dict[int, Mask]) -> Tensor:
    """[R, vocabulary]. They are changed in place if they are float32, and otherwise widened if need be."""
    if masks:
        logits = logits.float()
        (apply_on_host if logits.is_cpu else apply_on_device)(logits, masks)
    return logits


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
