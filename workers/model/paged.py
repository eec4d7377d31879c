"""Runs transformers' unmodified model on a flat batch of tokens, with attention swapped for paged attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from workers.engine.cache import PAGE_SIZE
from workers.engine.sequence import Chunk, Result
from workers.model.attention import plain
from workers.model.attention.layout import Attend, Layout, Options, Span
from workers.model.results import to_results

LayerAttention = Callable[[Tensor, Tensor, Tensor, Options], Tensor]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, paged: LayerAttention, **asked: Any
) -> tuple[Tensor, None]:
    """transformers calls this with [1, heads, T, head size], no mask, and the arguments given to the model."""
    scale = asked.get("scaling") or query.shape[-1] ** -0.5
    options = Options(scale, asked.get("sliding_window"), asked.get("softcap"), asked.get("s_aux"))
    return paged(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), options)[None], None


AttentionInterface.register("baton_paged", _attention)


@dataclass(frozen=True)
class Layer:
    """One attention call, as the model really makes it."""

    kv_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device
    window: int | None

    @property
    def token_bytes(self) -> int:
        return 2 * self.kv_heads * self.head_size * self.dtype.itemsize


class PagedRunner:
    def __init__(self, model: Any, input_device: torch.device) -> None:
        model.set_attn_implementation("baton_paged")
        self.model = model
        self.input_device = input_device
        self.layers = self._survey()
        self.attend: list[Attend] = [plain.attend for _ in self.layers]
        self.caches: list[Tensor] = []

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
        layers = zip(self.attend, self.caches, strict=True)

        def paged(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            attend, cache = next(layers)
            return attend(query, key, value, cache, layouts[cache.device], options)

        return self._forward(token_ids, layouts[self.input_device].positions, rows, paged)

    def _forward(self, token_ids: list[int], positions: Tensor, rows: list[int], paged: LayerAttention) -> Tensor:
        logits: Tensor = self.model(
            input_ids=torch.tensor([token_ids], device=self.input_device),
            position_ids=positions[None],
            logits_to_keep=torch.tensor(rows, dtype=torch.int64, device="cpu"),  # can index any device's tensor
            use_cache=False,
            paged=paged,
        ).logits
        return logits[0]

    @torch.inference_mode()
    def _survey(self) -> list[Layer]:
        """Run one token and watch: configs name these things in too many ways."""
        layers = []

        def record(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            layers.append(Layer(key.shape[1], key.shape[2], key.dtype, key.device, options.window))
            return torch.zeros_like(query)

        self._forward([0], torch.zeros(1, dtype=torch.int64, device=self.input_device), [0], record)
        return layers
