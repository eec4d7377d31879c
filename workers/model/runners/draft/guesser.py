"""One pass of a model that guesses. It samples with the request's own noise, so it guesses at every temperature."""

from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workers.engine.drafter import Guess, Row, Shadow
from workers.engine.kv_cache import PAGE_SIZE
from workers.model.runners.paged import PagedModel
from workers.model.sampling.masks import apply_masks
from workers.model.sampling.penalties import SampleRow
from workers.model.sampling.sampler import Sampler
from workers.model.transfer import Download, upload


class Guesser:
    """A `GuessModel`. Tables of one vocabulary may be padded to other sizes, and `vocabulary` is the served model's."""

    def __init__(self, paged: PagedModel, sampler: Sampler, vocabulary: int) -> None:
        self.paged = paged
        self._sampler = sampler
        self._vocabulary = vocabulary
        self._own_vocabulary: int = paged.model.config.get_text_config().vocab_size

    @torch.inference_mode()
    def __call__(self, rows: list[Row]) -> list[Guess]:
        logits = self.logits(rows).float()
        if missing := self._vocabulary - logits.shape[1]:  # the noise depends on the width
            logits = F.pad(logits, (0, missing), value=-torch.inf)
        masks = {
            number: mask
            for number, (shadow, _, _) in enumerate(rows)
            if shadow.real.constraint
            and (mask := shadow.real.constraint.peek(shadow.real.tokens, shadow.guesses)) is not None
        }
        logits = apply_masks(logits, masks)
        samples = [_sample_row(row.shadow) for row in rows]
        logits = self._sampler.bias(logits, samples)
        chances = logits.softmax(-1)
        for sample in samples:
            sample.biased = False
        tokens = self._sampler.sample(logits, samples)
        confidences = chances.gather(1, tokens[:, None])[:, 0].nan_to_num()
        return list(map(Guess, *Download(tokens, confidences).wait()))

    def logits(self, rows: list[Row]) -> Tensor:
        """After each row's last token: [rows, its own vocabulary]."""
        token_ids = [token if token < self._own_vocabulary else 0 for row in rows for token in row.token_ids]
        lasts = [stop - 1 for stop in accumulate(len(row.token_ids) for row in rows)]
        return self.paged.logits(token_ids, [row.span for row in rows], lasts)


class HeadGuesser(Guesser):
    """Gives a head each token's predecessor's hidden state: the model's own, or after a guess the head's."""

    def __init__(self, paged: PagedModel, sampler: Sampler, vocabulary: int, hidden: Tensor) -> None:
        """hidden: [the model's KV slots, width]"""
        super().__init__(paged, sampler, vocabulary)
        self._hidden = hidden
        self._last_rows: dict[int, int] = {}  # each shadow's in the last pass, by its slot

    def logits(self, rows: list[Row]) -> Tensor:
        head = self.paged.model
        if rows[0].shadow.guesses:
            source, places = head.latest, [self._last_rows[row.shadow.slot] for row in rows]
        else:
            source, places = self._hidden, []
            for shadow, span, _ in rows:
                pages = shadow.real.pages
                places += [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(span.start, span.stop)]
        head.previous[: len(places)] = source.index_select(0, upload(places, source.device, np.int64))
        self._last_rows = {row.shadow.slot: number for number, row in enumerate(rows)}
        return super().logits(rows)


def _sample_row(shadow: Shadow) -> SampleRow:
    real = shadow.real
    row = SampleRow(real.request, len(real.tokens) + len(shadow.guesses), shadow.slot)
    if real.request.sampling.penalised:
        row.uncounted, row.drafts, shadow.counted = real.tokens[shadow.counted :], shadow.guesses, len(real.tokens)
    return row
