"""transformers' own forward pass on a flat batch, with paged kernels for its attention and its recurrent mixers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from workers.engine.step import Span
from workers.model import latent
from workers.model.backends.layout import Attend, AttentionOptions, BatchLayout, ImageBlock
from workers.model.backends.plain.recurrence import Recurrence, Scan
from workers.model.cache import LayerCache

CPU = torch.device("cpu")
Kernel = Attend | Recurrence
StandIn = Callable[..., Tensor]  # called as a decoder layer is


class PagedPass:
    """One forward pass's way through the layers' caches. The model hands it to every layer, as `paged`."""

    def __init__(self, forward: "ModelForward", layout: BatchLayout, caches: Sequence[Tensor]) -> None:
        self.stand_ins = forward.stand_ins
        self.images = layout.images
        self.slots = layout.slots
        self._layout = layout
        self._layers = zip(forward.layers, forward.kernels, caches, strict=True)

    def next_layer(self) -> tuple[LayerCache, Kernel, Tensor, BatchLayout]:
        layer, kernel, cache = next(self._layers)
        layout = self._layout.on(layer.device)
        return layer, kernel, cache, layout.windowed if layer.window else layout

    def __call__(self, query: Tensor, key: Tensor, value: Tensor | None, options: AttentionOptions) -> Tensor:
        layer, attend, cache, layout = self.next_layer()
        assert not isinstance(attend, Recurrence)
        options = options._replace(window=layer.window, rank=layer.rank)
        if layer.source is not None:
            result = attend(query, None, None, cache, layout, options)
        else:
            result = attend(query, key, value, cache, layout, options)
        for block in self.images.blocks if self.images else ():
            if block.in_all_layers or layer.window:
                _look_ahead(attend, query, cache, layout, options, block, result)
        return result

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        _, kernel, states, layout = self.next_layer()
        assert isinstance(kernel, Recurrence)
        return kernel.convolve(x, weight, bias, silu, states, layout)

    def scan(self, scan: Scan) -> Tensor:
        _, kernel, states, layout = self.next_layer()
        assert isinstance(kernel, Recurrence)
        return kernel.scan(scan, states, layout)


class ModelForward:
    """A `Forward` on any kernels. `stand_ins` run in place of whole layers, in this forward pass and no other."""

    def __init__(
        self,
        model: Any,
        layers: Sequence[LayerCache],
        kernels: Sequence[Kernel],
        stand_ins: Mapping[nn.Module, StandIn] | None = None,
    ) -> None:
        self.layers = layers
        self.kernels = kernels
        self.stand_ins = stand_ins or {}
        self._model = model
        self._picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters
        devices = {parameter.device for parameter in model.parameters()}
        self._rows_device = devices.pop() if len(devices) == 1 and devices != {torch.device("meta")} else None
        for module in self.stand_ins:
            module.forward = partial(_layer_or_stand_in, module)

    def __call__(self, token_ids: Tensor, layout: BatchLayout, caches: Sequence[Tensor]) -> Tensor:
        inputs = {"input_ids": token_ids[None], "position_ids": layout.model_positions, "use_cache": False}
        paged = PagedPass(self, layout, caches)
        if not self._picks_rows:
            every: Tensor = self._model(**inputs, paged=paged).logits
            return every[0].index_select(0, layout.on(every.device).rows)
        # Indexes on the CPU suit a tensor on any device, but copying them there waits for it. So in a sharded model
        # the first pass shows which device the rows are picked on.
        rows = layout.on(self._rows_device).rows if self._rows_device else layout.rows.to(CPU)
        head = None if self._rows_device else self._model.get_output_embeddings()
        with head.register_forward_pre_hook(self._note_rows_device, prepend=True) if head else nullcontext():
            logits: Tensor = self._model(**inputs, paged=paged, logits_to_keep=rows).logits
        return logits[0]

    def keep_hidden(self, pool: Tensor) -> None:
        def store(decoder: nn.Module, inputs: Any, arguments: dict[str, Any], output: Any) -> None:
            if paged := arguments.get("paged"):
                pool.index_copy_(0, paged.slots, output.last_hidden_state[0].to(pool.dtype))

        self._model.get_decoder().register_forward_hook(store, with_kwargs=True)

    def _note_rows_device(self, head: Any, inputs: tuple[Tensor, ...]) -> None:
        self._rows_device = inputs[0].device


def _look_ahead(
    attend: Attend,
    query: Tensor,
    cache: Tensor,
    layout: BatchLayout,
    options: AttentionOptions,
    block: ImageBlock,
    result: Tensor,
) -> None:
    """Kernels are causal, so a block's queries are asked again from its last place. Windows begin as before."""
    rows, window, span = block.rows, options.window, layout.spans[block.span]
    last = Span(block.last, block.last + 1, span.pages, span.slot, span.first_page)
    alike = window is None or last.stop <= window
    for part in [rows] if alike else [range(row, row + 1) for row in rows]:
        if (key := (rows, len(part))) not in layout.memo:
            layout.memo[key] = BatchLayout.build([last] * len(part), layout.page_size, cache.device, layout.tables)
        wider = options._replace(window=window and window + rows[-1] - part[0])
        own = slice(part.start, part.stop)
        result[own] = attend(query[own], None, None, cache, layout.memo[key], wider)


def _layer_or_stand_in(module: nn.Module, *inputs: Any, **arguments: Any) -> Any:
    stand_in = getattr(arguments.get("paged"), "stand_ins", {}).get(module)
    return stand_in(*inputs, **arguments) if stand_in else type(module).forward(module, *inputs, **arguments)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, paged: PagedPass, **asked: Any
) -> tuple[Tensor, None]:
    """transformers calls this with [1, heads, T, head size], no mask, and the arguments given to the model."""
    scale = asked.get("scaling") or query.shape[-1] ** -0.5
    options = AttentionOptions(scale, softcap=asked.get("softcap"), sinks=asked.get("s_aux"))  # the window is known
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    if latent.is_latent(module):
        return latent.attend(module, query, key, value, partial(paged, value=None, options=options))[None], None
    return paged(query, key, value, options)[None], None


AttentionInterface.register("baton_paged", _attention)
