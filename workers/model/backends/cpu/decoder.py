"""A whole step of a decoder in one native call, since Python alone costs 0.3 ms a layer."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from workers.model.backends import adapter_rows
from workers.model.backends.cpu import abi, recurrence
from workers.model.backends.cpu.abi import pointer
from workers.model.backends.cpu.attention import SLOTS, NativeLayout, describe
from workers.model.backends.cpu.build import library
from workers.model.backends.cpu.layers import Structs, targets
from workers.model.backends.cpu.lora import NativeLowRankProducts
from workers.model.backends.cpu.memory import CACHE_LINE, Arena
from workers.model.backends.layout import AttentionOptions, BatchLayout, ImageRows, Ints
from workers.model.backends.plain.backend import NoKernel
from workers.model.decoder import Attention, DecoderStack, DeltaNet


class FusedDecoder:
    """A decoder's forward pass in C, on the packed weights that the model's own forward pass uses too.

    Activations are float32 whatever the model's dtype. Caches are in `cpu.attention`'s order. One thread at a time.
    """

    def __init__(self, decoder: DecoderStack, windows: Sequence[int | None], max_tokens: int = 512) -> None:
        """Raises NoKernel. `windows` has one for each cache. Buffers are made for `max_tokens`, and can grow."""
        self._decoder = decoder
        for mixer in (layer.attention for layer in decoder.layers):
            if isinstance(mixer, Attention) and mixer.head_size % SLOTS:
                raise NoKernel(f"its head size, {mixer.head_size}, is not a multiple of {SLOTS}")
        self._kernels = library()
        self._structs = structs = Structs()
        self._windows = windows
        self._layers = (abi.CLayer * len(decoder.layers))(*map(structs.layer, decoder.layers))
        ends = structs.norm(decoder.norm), structs.matrix(decoder.head), decoder.logit_scale, decoder.logit_cap or 0
        self._struct = abi.CDecoder(ctypes.addressof(self._layers), len(self._layers), *ends)
        self._caches: list[tuple[int, torch.Size, torch.dtype]] = []
        self._hidden: Tensor | None = None
        self._low_rank: NativeLowRankProducts | None = None
        self._reserve(max_tokens)

    def adapt(self, products: NativeLowRankProducts, number: Callable[[nn.Module], int]) -> None:
        """Apply these adapters' updates from now on. `number` says what they call each linear layer."""
        for struct, layer in zip(self._layers, self._decoder.layers, strict=True):
            struct.targets = targets(layer, number)
        self._low_rank, self._struct.head_target = products, number(self._decoder.head)

    def keep_hidden(self, pool: Tensor) -> None:
        self._hidden = pool

    @torch.inference_mode()
    def __call__(self, token_ids: Tensor, layout: BatchLayout, caches: Sequence[Tensor]) -> Tensor:
        tokens = Tokens(NativeLayout.of(layout), NativeLayout.of(layout.windowed))
        count = len(tokens.full.positions)
        asked = layout.rows.numpy()
        if token_ids.shape != (count,):
            raise ValueError(f"the layout has {count} tokens, but the ids are {tuple(token_ids.shape)}")
        if asked.ndim != 1 or (asked.size and not 0 <= asked.min() <= asked.max() < count):
            raise ValueError(f"logit rows must be whole numbers from 0 to {count - 1}")
        self._bind(caches, tokens)
        if count > len(self._state):
            self._reserve(count)

        state = self._embed(token_ids, layout.images)
        tables = [
            [part[0].contiguous() for part in each(state, layout.model_positions)] for each in self._decoder.rotaries
        ]
        angles = (abi.CAngles * len(tables))(*(abi.CAngles(*map(abi.rows, table)) for table in tables))
        images = NativeImages(layout.images, tokens)
        states = min((cache for cache in caches if _holds_states(cache)), key=len, default=None)
        runs = abi.CRuns() if states is None else recurrence.runs(layout, states)
        ascending = np.unique(asked)
        wanted = tokens.select(ascending)
        logits = state.new_empty((len(ascending), self._struct.head.outputs))
        rows = tokens.struct(), wanted.struct(), ascending.ctypes.data
        if self._low_rank and adapter_rows.adapting.get():
            numbers = adapter_rows.numbers(layout)
            tiles = adapter_rows.cut_tiles(numbers), adapter_rows.cut_tiles(numbers[ascending])
            rows[0].lora, rows[1].lora = map(self._low_rank.struct, tiles)
        step = abi.CStep(*rows, runs, images.struct, ctypes.addressof(angles), pointer(logits))
        hidden = None if self._hidden is None else state.new_empty(state.shape)
        self._kernels.baton_decode(byref(self._struct), byref(step), pointer(hidden), torch.get_num_threads())
        if self._hidden is not None and hidden is not None:
            self._hidden.index_copy_(0, layout.slots, hidden.to(self._hidden.dtype))
        return logits if np.array_equal(asked, ascending) else logits[torch.from_numpy(ascending.searchsorted(asked))]

    def _embed(self, token_ids: Tensor, images: ImageRows | None) -> Tensor:
        state = self._state[: len(token_ids)].copy_(self._decoder.embedding(token_ids))
        if images:
            state[images.rows] = images.embeddings[:, 0].float()
        return state if (scale := self._decoder.embedding_scale) == 1 else state.mul_(scale)

    def _bind(self, caches: Sequence[Tensor], tokens: "Tokens") -> None:
        """Point each layer at its cache. They seldom change, so the full check is not repeated every step."""
        if len(caches) != len(self._windows):
            raise ValueError(f"expected {len(self._windows)} caches, got {len(caches)}")
        seen = [(cache.data_ptr(), cache.shape, cache.dtype) for cache in caches]
        pools = zip(caches, self._windows, strict=True)
        paged = ((cache.shape, tokens.of(window)) for cache, window in pools if not _holds_states(cache))
        if seen == self._caches and all(s[2] >= own.pages_needed and s[3] == own.page_size for s, own in paged):
            return
        self._caches, pools = [], zip(caches, self._windows, strict=True)
        for layer, described in zip(self._layers, self._decoder.layers, strict=True):
            cache, window = next(pools)
            if isinstance(mixer := described.attention, DeltaNet):
                _bind_states(layer.delta_net, cache, next(pools)[0])
                continue
            options = AttentionOptions(mixer.scale, window, mixer.softcap, mixer.sinks)
            heads = layer.output.inputs // mixer.head_size
            layer.attention = own = describe(cache, heads, tokens.of(window), options)
            width = ((1 + mixer.gated) * heads + 2 * own.kv_heads) * mixer.head_size
            if (own.head_size, width) != (mixer.head_size, _outputs(layer.qkv)):
                raise ValueError(f"a cache of {tuple(cache.shape)} does not fit the model's heads")
        self._caches = seen

    def _reserve(self, tokens: int) -> None:
        def widest(name: str) -> int:
            return max(int(attrgetter(name)(layer)) for layer in self._layers)

        hidden, mixed = self._struct.head.inputs, widest("delta_net.qkv.outputs")
        widths = dict.fromkeys(("state", "normed", "update"), hidden)
        widths |= {"qkv": max(mixed, *(_outputs(layer.qkv) for layer in self._layers))}
        widths |= {"inner": max(mixed, 2 * widest("down.inputs") + SLOTS), "attended": widest("output.inputs")}
        widths |= dict.fromkeys(("decays", "rates"), widest("delta_net.rate.outputs"))
        widths |= {"gates": widths["attended"] * widest("gated")}
        self._arena, self._buffers = Arena(16 << 20), list[Tensor]()
        for name, width in widths.items():
            setattr(self._struct, name, self._rows(tokens, width))
        self._state = self._buffers[0][:, :hidden]
        if width := self._structs.expert_width:
            experts, pairs = widest("mixture.router.outputs"), tokens * widest("mixture.top_k")
            rows = self._rows(tokens, experts), self._rows(pairs, hidden), self._rows(pairs, width + SLOTS)
            lists = [self._arena.zeros([pairs], torch.float32)]
            lists += [self._arena.zeros([size], torch.int64) for size in (pairs, pairs, experts + 2)]
            self._buffers += lists
            self._struct.routing = abi.CRouting(*rows, *map(pointer, lists))

    def _rows(self, count: int, width: int) -> abi.CRows:
        line = CACHE_LINE // 4
        # An odd number of cache lines a row spreads a tile's rows over the cache's sets.
        self._buffers.append(buffer := self._arena.zeros((count, (-(-width // line) | 1) * line), torch.float32))
        return abi.rows(buffer)


class Tokens(NamedTuple):
    """A step's tokens twice, since the layers that have a window may have pages of their own."""

    full: NativeLayout
    windowed: NativeLayout

    def of(self, window: int | None) -> NativeLayout:
        return self.windowed if window else self.full

    def select(self, rows: Ints) -> "Tokens":
        return Tokens(self.full.select(rows), self.windowed.select(rows))

    def struct(self) -> abi.CTokens:
        return abi.CTokens(self.full.struct(), self.windowed.struct())


class NativeImages:
    """A step's images as the kernel reads them. It keeps alive what its struct points into."""

    def __init__(self, images: ImageRows | None, tokens: Tokens) -> None:
        self.struct = abi.CImages()
        if images is None:
            return
        self._tensors = images.rows.contiguous(), images.embeddings.float().contiguous()
        self._lasts = [tokens.select(np.full(len(block.rows), block.rows[-1])) for block in images.blocks]
        self._blocks = (abi.CBlock * len(images.blocks))()
        for index, (block, last) in enumerate(zip(images.blocks, self._lasts, strict=True)):
            self._blocks[index] = abi.CBlock(last.struct(), block.rows.start, block.in_all_layers)
        counts = len(images.rows), images.embeddings.shape[1] - 1, len(images.blocks)
        self.struct = abi.CImages(*map(pointer, self._tensors), ctypes.addressof(self._blocks), *counts)


def _outputs(matrices: Sequence[abi.CMatrix]) -> int:
    return sum(matrix.outputs for matrix in matrices)


def _holds_states(cache: Tensor) -> bool:
    return cache.ndim == 4


def _bind_states(net: abi.CDeltaNet, inputs: Tensor, states: Tensor) -> None:
    convolution, scan = net.convolution, net.recurrence
    shapes = (1, convolution.width - 1, convolution.channels), (scan.heads, scan.key_size, scan.value_size)
    for pool, shape in zip((inputs, states), shapes, strict=True):
        if pool.shape[1:] != shape or pool.dtype != torch.float32 or not pool.is_contiguous():
            raise ValueError(f"states of {pool.dtype} {tuple(pool.shape)} do not fit the model's, of {shape}")
    convolution.states, scan.states = pointer(inputs), pointer(states)
