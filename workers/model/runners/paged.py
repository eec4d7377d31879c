"""The runner for causal attention and hybrids: one flat batch a step, over pools of KV pages and recurrent states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workers.common.ranks import Ranks
from workers.engine.kv_cache import PAGE_SIZE
from workers.engine.step import Runner, Span, Step, Wait, Work
from workers.model.backends.layout import BatchLayout, Forward, PageTables
from workers.model.backends.plain.backend import Backend
from workers.model.backends.plain.forward import ModelForward
from workers.model.cache import LayerCache, zeroed_pools
from workers.model.sampling.results import PendingStep
from workers.model.sampling.sampler import Sampler
from workers.model.transfer import upload

Amend = Callable[[BatchLayout], BatchLayout] | None  # adds a step's images


@dataclass(frozen=True)
class PagedModel:
    """A forward pass and the KV pool that it works on. A faster candidate is a copy with another `forward`."""

    model: Any
    device: torch.device  # where its inputs go
    layers: Sequence[LayerCache]
    forward: Forward
    caches: Sequence[Tensor]  # one for each layer, on that layer's device
    tables: PageTables = field(default_factory=PageTables)
    ranks: Ranks = field(default_factory=Ranks)
    adapted: Forward | None = None  # for the steps in which some sequence has a LoRA adapter

    @classmethod
    def plain(cls, model: Any, device: torch.device, layers: Sequence[LayerCache], pages: int) -> "PagedModel":
        """On plain torch. From here on, the model's own attention is replaced."""
        model.set_attn_implementation("baton_paged")
        caches = zeroed_pools(layers, pages)
        kernels = [Backend(layer.device).kernel(layer) for layer in layers]
        return cls(model, device, layers, ModelForward(model, layers, kernels), caches)

    @property
    def has_states(self) -> bool:
        return any(layer.has_state for layer in self.layers)

    def with_caches(self, caches: Sequence[Tensor]) -> "PagedModel":
        return replace(self, caches=caches, tables=PageTables())

    @torch.inference_mode()
    def logits(self, token_ids: list[int] | Tensor, spans: list[Span], rows: list[int], amend: Amend = None) -> Tensor:
        """One forward pass over the flat batch. Returns [len(rows), vocabulary]."""
        with self.ranks.together("the start of a forward pass"):  # a graph, once begun, needs every rank
            ids = token_ids if isinstance(token_ids, Tensor) else upload(token_ids, self.device, np.int64)
            layout = BatchLayout.build(spans, PAGE_SIZE, self.device, self.tables, rows, self.has_states)
        forward = self.adapted if self.adapted and any(span.adapter for span in spans) else self.forward
        return forward(ids, amend(layout) if amend else layout, self.caches)


class PagedRunner(Runner):
    """Runs each step as one forward pass. A step may be queued before the last one's tokens reach the host."""

    def __init__(self, paged: PagedModel, sampler: Sampler, stages: int = 1) -> None:
        super().__init__(stages)
        self.paged = paged
        self.sampler = sampler
        self._latest: Callable[[], PendingStep] | None = None

    @torch.inference_mode()
    def launch(self, step: Step, work: list[Work]) -> Wait:
        token_ids: list[int] | Tensor = step.token_ids
        before = self._latest() if step.follows and self._latest else None
        if before:  # its tokens are still on the device
            token_ids = before.tokens.index_select(0, upload(step.follows, self.paged.device, np.int64))
            if step.token_ids:
                token_ids = torch.cat([token_ids, upload(step.token_ids, self.paged.device, np.int64)])
        logits = self._logits(token_ids, step, work)
        if before and any(slot.constraint for slot, _ in work[: len(step.follows)]):
            # A grammar's mask needs the last token. So the sampling waits for that, while the forward pass runs.
            self._latest = latest = cache(partial(self._sample_after, before, step, work, logits))
            return lambda: latest().results()
        pending = PendingStep(work, logits, self.sampler)
        self._latest = lambda: pending
        return pending.results

    def _logits(self, token_ids: list[int] | Tensor, step: Step, work: list[Work]) -> Tensor:
        return self.paged.logits(token_ids, [entry.span for entry in step.entries], step.logit_rows)

    @torch.inference_mode()
    def _sample_after(self, before: PendingStep, step: Step, work: list[Work], logits: Tensor) -> PendingStep:
        results = before.results()
        for (slot, entry), row in zip(work, step.follows, strict=False):
            slot.tokens[entry.span.start :] = results[row].ids
        return PendingStep(work, logits, self.sampler)
