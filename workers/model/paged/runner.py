"""Runs transformers' unmodified model on a flat batch of tokens, with attention swapped for paged attention."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from workers.engine.cache import PAGE_SIZE
from workers.engine.sequence import Chunk, Result
from workers.model import sampling
from workers.model.attention import plain
from workers.model.attention.layout import Attend, Layout, Options, Span
from workers.model.paged.survey import Layer
from workers.model.results import Outcome
from workers.model.transfer import upload

LayerAttention = Callable[[Tensor, Tensor, Tensor, Options], Tensor]
Shortcut = Callable[[Tensor, list[Span], list[int]], Tensor | None]  # as `logits`; None declines the step

CPU = torch.device("cpu")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, paged: LayerAttention, **asked: Any
) -> tuple[Tensor, None]:
    """transformers calls this with [1, heads, T, head size], no mask, and the arguments given to the model."""
    scale = asked.get("scaling") or query.shape[-1] ** -0.5
    options = Options(scale, softcap=asked.get("softcap"), sinks=asked.get("s_aux"))  # the survey knows the window
    return paged(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), options)[None], None


AttentionInterface.register("baton_paged", _attention)


class PagedRunner:
    """It starts on plain torch. `workers.model.tuning` swaps in faster parts."""

    def __init__(self, model: Any, input_device: torch.device, layers: list[Layer]) -> None:
        self.model = model
        self.input_device = input_device
        self.layers = layers
        self.on_one_device = all(parameter.device == input_device for parameter in model.parameters())
        self.caches: list[Tensor] = []
        self.attend: list[Attend] = [plain.attend for _ in self.layers]
        self.draw: sampling.Draw = sampling.draw
        self.new_cache: Callable[[tuple[int, ...], Layer], Tensor] = _empty
        self.shortcut: Shortcut | None = None
        self._latest: Outcome | None = None
        self._picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters
        model.set_attn_implementation("baton_paged")

    @property
    def window(self) -> int | None:
        """How far back any layer looks, if all are limited."""
        windows = [layer.window for layer in self.layers if layer.window]
        return max(windows) if len(windows) == len(self.layers) else None

    def token_bytes(self) -> dict[torch.device, int]:
        """What one token's KV takes on each device."""
        devices = {layer.device for layer in self.layers}
        return {device: sum(each.token_bytes for each in self.layers if each.device == device) for device in devices}

    def allocate(self, pages: int) -> None:
        """Each layer's KV lives on that layer's device. Page 0 is the spare."""
        self.caches.clear()
        for layer in self.layers:
            shape = (2, layer.kv_heads, pages + 1, PAGE_SIZE, layer.head_size)
            self.caches.append(self.new_cache(shape, layer))

    def run(self, batch: list[Chunk]) -> list[Result]:
        return self._start(batch).results()

    def launch(self, batch: list[Chunk]) -> Callable[[], list[Result]]:
        """Queue a step on the device without waiting for it, or for the one before."""
        self._latest = self._start(batch)
        return self._latest.results

    @torch.inference_mode()
    def _start(self, batch: list[Chunk]) -> Outcome:
        spans, rows, offset = [], [], 0
        for chunk in batch:
            spans.append(Span(chunk.start, chunk.stop, chunk.sequence.pages))
            rows += [offset + position - chunk.start for position in chunk.logit_positions]
            offset += chunk.size
        token_ids: list[int] | Tensor
        if self._latest is not None and batch[0].follows is not None:  # its tokens are still on the device
            earlier = upload([chunk.follows for chunk in batch], self.input_device, np.int64)
            token_ids = self._latest.tokens.index_select(0, earlier)
        else:
            token_ids = [token for chunk in batch for token in chunk.token_ids]
        return Outcome(batch, self.logits(token_ids, spans, rows), self.draw)

    @torch.inference_mode()
    def logits(self, token_ids: list[int] | Tensor, spans: list[Span], rows: list[int]) -> Tensor:
        """One forward pass over the flat batch. Returns [len(rows), vocabulary]."""
        ids = token_ids if isinstance(token_ids, Tensor) else upload(token_ids, self.input_device, np.int64)
        if self.shortcut is not None and (logits := self.shortcut(ids, spans, rows)) is not None:
            return logits
        return self.forward(ids, Layout.build(spans, PAGE_SIZE, self.input_device), rows)

    def forward(self, token_ids: Tensor, layout: Layout, rows: list[int] | None = None) -> Tensor:
        """The model's own forward pass. Without `rows`, it gives every token's logits."""
        layouts = {self.input_device: layout}
        layers = zip(self.layers, self.attend, self.caches, strict=True)

        def paged(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            layer, attend, cache = next(layers)
            if layer.device not in layouts:  # only now, so that this batch doesn't wait for a later stage's device
                layouts[layer.device] = Layout.build(layout.spans, PAGE_SIZE, layer.device)
            return attend(query, key, value, cache, layouts[layer.device], options._replace(window=layer.window))

        # Indexes on the CPU suit a tensor on any device, but copying them there waits for it.
        kept = None if rows is None else upload(rows, self.input_device if self.on_one_device else CPU, np.int64)
        logits: Tensor = self.model(
            input_ids=token_ids[None],
            position_ids=layout.positions[None],
            use_cache=False,
            paged=paged,
            **({"logits_to_keep": kept} if self._picks_rows and kept is not None else {}),
        ).logits
        return logits[0] if self._picks_rows or kept is None else logits[0, kept]


def _empty(shape: tuple[int, ...], layer: Layer) -> Tensor:
    return torch.empty(shape, dtype=layer.dtype, device=layer.device)
