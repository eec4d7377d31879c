"""The paged runner of a model that takes images."""

import logging
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.common.logs import NO_USER_TEXT
from workers.engine.step import Result, Slot, Span, Step, Wait, Work
from workers.model.backends.layout import BatchLayout, ImageBlock, ImageRows
from workers.model.probe import describe
from workers.model.runners.paged import PagedModel, PagedRunner
from workers.model.sampling.sampler import Sampler
from workers.model.transfer import upload
from workers.model.vision.tower import Embedded, Tower
from workers.protocol.messages import Image

log = logging.getLogger("baton")


@dataclass
class Seen:
    """What a slot keeps for a sequence that has images."""

    positions: NDArray[np.int64] | None = None  # [3, the prompt's length], if an image takes fewer than it has tokens
    shift: int = 0  # from the place of a token of the answer to its position
    error: str | None = None


class SeeingRunner(PagedRunner):
    """An image goes through the tower when a step first reaches it, so one in a cached prefix never does."""

    def __init__(self, paged: PagedModel, sampler: Sampler, stages: int, tower: Tower) -> None:
        super().__init__(paged, sampler, stages)
        self.tower = tower

    def launch(self, step: Step, work: list[Work]) -> Wait:
        wait = super().launch(step, work)
        errors = {at: slot.state.error for at, (slot, _) in enumerate(work) if slot.state and slot.state.error}
        return lambda: [Result(error=errors[at]) if at in errors else each for at, each in enumerate(wait())]

    def _logits(self, token_ids: list[int] | Tensor, step: Step, work: list[Work]) -> Tensor:
        if not any(slot.request.images for slot, _ in work):
            return super()._logits(token_ids, step, work)
        images, spans = self._images(work), [entry.span for _, entry in work]

        def with_images(layout: BatchLayout) -> BatchLayout:
            if not self.tower.has_grid:
                return replace(layout, images=images)
            positions = np.concatenate([self._positions(slot, entry.span) for slot, entry in work], 1)
            ids = upload(positions[:, None] if images else positions[:1], self.paged.device)  # text has three alike
            return replace(layout, images=images, position_ids=ids)

        return self.paged.logits(token_ids, spans, step.logit_rows, with_images)

    def _images(self, work: list[Work]) -> ImageRows | None:
        rows, embeddings, blocks, first_row = [], [], [], 0
        for index, (slot, entry) in enumerate(work):
            span = entry.span
            for image in slot.request.images:
                if image.start < span.stop and span.start < image.stop and (embedded := self._embed(slot, image)):
                    places = embedded.offsets + image.start
                    inside = (places >= span.start) & (places < span.stop)
                    rows.append(places[inside] - span.start + first_row)
                    embeddings.append(embedded.embeddings[inside])
                    if self.tower.looks_ahead:
                        everywhere = self.tower.looks_ahead == "all"
                        blocks += _blocks(places[inside].tolist(), index, first_row - span.start, everywhere)
            first_row += span.stop - span.start
        return ImageRows(torch.cat(rows), torch.cat(embeddings), blocks) if rows else None

    def _embed(self, slot: Slot, image: Image) -> Embedded | None:
        """A failure, such as running out of memory, is that request's alone."""
        try:
            embedded = self.tower.embed(image)
            if embedded.offsets[-1] + 1 != image.stop - image.start:
                raise ValueError("another worker gave it another number of tokens")
        except torch.AcceleratorError:
            raise  # the device is lost to every request
        except Exception as error:
            log.exception("The vision tower failed", extra=NO_USER_TEXT)
            self._seen(slot).error = f"The model failed on an image ({describe(error)}). Try another size."
            return None
        return embedded

    def _positions(self, slot: Slot, span: Span) -> NDArray[np.int64]:
        seen = self._seen(slot) if slot.request.images else Seen()
        positions = np.tile(np.arange(span.start, span.stop) + seen.shift, (3, 1))
        if seen.positions is not None:
            known = seen.positions[:, span.start : span.stop]
            positions[:, : known.shape[1]] = known
        return positions

    def _seen(self, slot: Slot) -> Seen:
        if slot.state is None:
            slot.state, prompt = Seen(), slot.request.prompt
            try:
                if self.tower.has_grid:
                    slot.state.positions = self.tower.positions(prompt, slot.request.images).numpy()
                    slot.state.shift = int(slot.state.positions.max()) + 1 - len(prompt)
            except (IndexError, RuntimeError, ValueError):  # as when a template prints nothing between two images
                slot.state.error = "The images don't fit their places in the prompt. Check the chat template."
        seen: Seen = slot.state
        return seen


def _blocks(places: list[int], span: int, to_row: int, in_all_layers: bool) -> list[ImageBlock]:
    """Each unbroken run of an image's tokens."""
    blocks = []
    for _, pairs in groupby(enumerate(places), lambda pair: pair[1] - pair[0]):
        run = [place for _, place in pairs]
        blocks.append(ImageBlock(range(run[0] + to_row, run[-1] + 1 + to_row), span, run[-1], in_all_layers))
    return blocks
