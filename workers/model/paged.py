"""Runs transformers' unmodified model on a flat batch of tokens, with attention swapped for paged attention."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from workers.engine.cache import PAGE_SIZE
from workers.engine.sequence import Chunk, Result
from workers.model.attention import plain
from workers.model.attention.layout import Attend, Layout, Options, Span
from workers.model.results import to_results
from workers.model.survey import Layer

LayerAttention = Callable[[Tensor, Tensor, Tensor, Options], Tensor]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, paged: LayerAttention, **asked: Any
) -> tuple[Tensor, None]:
    """transformers calls this with [1, heads, T, head size], no mask, and the arguments given to the model."""
    scale = asked.get("scaling") or query.shape[-1] ** -0.5
    options = Options(scale, softcap=asked.get("softcap"), sinks=asked.get("s_aux"))  # the survey knows the window
    return paged(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), options)[None], None


AttentionInterface.register("baton_paged", _attention)


class PagedRunner:
    def __init__(self, model: Any, input_device: torch.device, layers: list[Layer]) -> None:
        self.model = model
        self.input_device = input_device
        self.layers = layers
        self.attend: list[Attend] = [plain.attend for _ in self.layers]
        self.caches: list[Tensor] = []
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
            self.caches.append(torch.empty(shape, dtype=layer.dtype, device=layer.device))

    @torch.inference_mode()
    def run(self, batch: list[Chunk]) -> list[Result]:
        token_ids: list[int] = []
        spans, rows = [], []
        for chunk in batch:
            spans.append(Span(chunk.start, chunk.stop, chunk.sequence.pages))
            rows += [len(token_ids) + position - chunk.start for position in chunk.logit_positions]
            token_ids += chunk.token_ids
        return to_results(batch, self.logits(token_ids, spans, rows))

    @torch.inference_mode()
    def logits(self, token_ids: list[int], spans: list[Span], rows: list[int]) -> Tensor:
        """One forward pass over the flat batch. Returns [len(rows), vocabulary]."""
        devices = {self.input_device, *(layer.device for layer in self.layers)}
        layouts = {device: Layout.build(spans, PAGE_SIZE, device) for device in devices}
        layers = zip(self.layers, self.attend, self.caches, strict=True)

        def paged(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            layer, attend, cache = next(layers)
            return attend(query, key, value, cache, layouts[cache.device], options._replace(window=layer.window))

        return self._forward(token_ids, layouts[self.input_device].positions, rows, paged)

    def _forward(self, token_ids: list[int], positions: Tensor, rows: list[int], paged: LayerAttention) -> Tensor:
        kept = torch.tensor(rows, dtype=torch.int64, device="cpu")  # can index any device's tensor
        logits: Tensor = self.model(
            input_ids=torch.tensor([token_ids], device=self.input_device),
            position_ids=positions[None],
            use_cache=False,
            paged=paged,
            **({"logits_to_keep": kept} if self._picks_rows else {}),
        ).logits
        return logits[0] if self._picks_rows else logits[0, kept]
