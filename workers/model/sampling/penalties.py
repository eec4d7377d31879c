"""Repetition, frequency and presence penalties, from token counts that stay on the device."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from workers.model.transfer import upload
from workers.protocol.messages import GenerateRequest


class SampleRow(Struct, gc=False):
    """One token to choose. Only a row with penalties needs `uncounted`, `drafts` and `kept`."""

    request: GenerateRequest
    position: int  # how many tokens come before it
    slot: int = 0
    uncounted: Sequence[int] = ()  # the sequence's tokens that its slot has not been given yet
    drafts: Sequence[int] = ()  # what comes between those and this row, and may be thrown away
    kept: bool = False  # its token is sure to stand, so it is counted on the device, before the host knows it
    biased: bool = True  # False if the request is known to have no `logit_bias` or `min_tokens`


class Penalties:
    """A row of counts for each slot, so that a step uploads only its new tokens."""

    def __init__(self) -> None:
        # [slots, vocabulary]: twice a token's count in the answer, plus 1 if it is in the prompt
        self._counts: Tensor | None = None
        self.lock = threading.Lock()  # the stages of a sharded model sample in threads

    def apply(self, logits: Tensor, rows: list[SampleRow]) -> None:
        """float32 [R, vocabulary], in place."""
        chosen = [index for index, row in enumerate(rows) if row.request.sampling.penalised]
        if chosen:
            with self.lock:
                rows = [rows[index] for index in chosen]
                (_apply_sparse if logits.is_cpu else _apply_dense)(logits, chosen, rows, self.update(logits, rows))

    def keep(self, tokens: Tensor, rows: list[SampleRow]) -> None:
        """Count the tokens that were drawn for the rows that are `kept`."""
        if kept := [(index, row.slot) for index, row in enumerate(rows) if row.kept]:
            indexes, slots = upload(kept, tokens.device, np.int64).T
            with self.lock:
                assert self._counts is not None
                cells = slots * self._counts.shape[1] + tokens.index_select(0, indexes)
                self._counts.view(-1).index_add_(0, cells, self._counts.new_full(cells.shape, 2))

    def update(self, logits: Tensor, rows: list[SampleRow]) -> Tensor:
        """The counts, with the rows' uncounted tokens added. Hold the lock until their use is queued."""
        rows = [row for row in rows if row.uncounted]
        slots = 1 << max((row.slot for row in rows), default=0).bit_length()
        if self._counts is None:
            self._counts = logits.new_zeros(slots, logits.shape[1], dtype=torch.int32)
        elif slots > len(self._counts):
            self._counts = F.pad(self._counts, (0, 0, 0, slots - len(self._counts)))
        prompts, answers = [], []
        for row in rows:
            tokens = row.uncounted
            if len(tokens) + len(row.drafts) == row.position:  # they are all of its tokens, so it is new to the slot
                prompts.append((row.slot, tokens[: len(row.request.prompt)]))
                tokens = tokens[len(row.request.prompt) :]
            answers.append((row.slot, tokens))
        if prompts:
            self._counts.index_fill_(0, upload([slot for slot, _ in prompts], logits.device, np.int64), 0)
            self._counts.view(-1).index_fill_(0, _cells(self._counts, prompts), 1)
        _count(self._counts, answers)
        return self._counts


def _apply_dense(logits: Tensor, chosen: list[int], rows: list[SampleRow], table: Tensor) -> None:
    """A GPU passes over whole rows sooner than the host could tell it which tokens matter."""
    counts = table.index_select(0, upload([row.slot for row in rows], logits.device, np.int64))
    _count(counts, [(index, row.drafts) for index, row in enumerate(rows)])
    indexes = upload(chosen, logits.device, np.int64)
    logits.index_copy_(0, indexes, _penalised(logits.index_select(0, indexes), counts, rows))


def _apply_sparse(logits: Tensor, chosen: list[int], rows: list[SampleRow], table: Tensor) -> None:
    for index, row in zip(chosen, rows, strict=True):
        counts = table[row.slot, None].clone() if row.drafts else table[row.slot, None]
        _count(counts, [(0, row.drafts)])
        seen = torch.from_numpy(np.flatnonzero(counts.numpy() != 0))
        logits[index, seen] = _penalised(logits[index, seen][None], counts[:, seen], [row])[0]


def _penalised(scores: Tensor, counts: Tensor, rows: list[SampleRow]) -> Tensor:
    """scores and counts: [rows, tokens]."""
    samplings = [row.request.sampling for row in rows]
    values = [(each.repetition_penalty, each.frequency_penalty, each.presence_penalty) for each in samplings]
    repetition, frequency, presence = upload(values, scores.device, np.float32).T[:, :, None]  # each [rows, 1]
    if any(each.repetition_penalty != 1 for each in samplings):  # on the prompt too, as in transformers
        factor = torch.where(counts > 0, repetition, 1)
        scores = torch.where(scores > 0, scores / factor, scores * factor)
    if any(each.frequency_penalty or each.presence_penalty for each in samplings):  # on the answer, as at OpenAI
        said = counts >> 1
        scores = scores - (said * frequency + (said > 0) * presence)
    return scores


def _count(counts: Tensor, answers: list[tuple[int, Sequence[int]]]) -> None:
    if answers := [(row, tokens) for row, tokens in answers if tokens]:
        cells = _cells(counts, answers)
        counts.view(-1).index_add_(0, cells, counts.new_full(cells.shape, 2))


def _cells(counts: Tensor, rows: list[tuple[int, Sequence[int]]]) -> Tensor:
    """Where each row's tokens are in the flattened counts."""
    cells = [np.asarray(tokens, np.int64) + row * counts.shape[1] for row, tokens in rows]
    return upload(np.concatenate(cells), counts.device)
