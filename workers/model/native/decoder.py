"""A whole step of a dense Llama-like model in one native call, since Python alone costs 0.3 ms a layer."""

import ctypes
from collections.abc import Sequence
from ctypes import byref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workers.model.attention.layout import Layout, Options
from workers.model.native import abi
from workers.model.native.abi import pointer
from workers.model.native.attention import SLOTS, Tokens, describe
from workers.model.native.build import library
from workers.model.native.linear import PackedEmbedding, PackedLinear, is_hooked, is_packable, pack_linears
from workers.model.native.memory import CACHE_LINE, Arena

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")  # those whose forward kernels/decoder.c repeats
PARTS = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with the longest sequence in a batch


class FusedDecoder:
    """Packs the model's linear layers in place and shares them, so the model's own forward still works.

    Activations are float32 whatever the model's dtype. Caches are in `native.attention`'s order. One thread at a time.
    """

    @staticmethod
    def refusal(model: Any) -> str | None:
        """Why this model cannot be fused, or None. It may be asked before or after packing."""
        family = type(model).__name__.removesuffix("ForCausalLM")
        if family not in FAMILIES:
            return f"{type(model).__name__} is not one of the fused families ({', '.join(FAMILIES)})"
        if model.config.hidden_act not in ("silu", "swish"):
            return f"its activation is {model.config.hidden_act}, not SiLU"
        for name, module in model.named_modules():
            if not _is_expected(module, family):
                return f"{name or 'the model'} is a {type(module).__name__} that is altered or cannot be packed"
        if any(not tensor.is_cpu for tensor in model.parameters()):
            return "it is not wholly on the CPU"
        if not _layers(model) or not getattr(model.config, "is_causal", True):
            return "it has no causal layers"
        rotary, size = model.model.rotary_emb, _layers(model)[0].self_attn.head_dim
        if rotary.rope_type not in STATIC_ROPE:
            return f"its {rotary.rope_type} RoPE depends on the sequence's length"
        if size % SLOTS:
            return f"its head size, {size}, is not a multiple of {SLOTS}"
        if 2 * len(rotary.inv_freq) != size:
            return "its RoPE turns only a part of each head"
        return None

    def __init__(self, model: Any, max_tokens: int = 512) -> None:
        """Buffers are made for steps of `max_tokens`, and grow if a longer one comes."""
        if reason := self.refusal(model):
            raise ValueError(f"the model cannot be fused: {reason}")
        pack_linears(model)
        self._kernels = library()
        self._embed, self._rotary = model.model.embed_tokens, model.model.rotary_emb
        self._held: list[object] = []  # whatever the structs point into
        layers = _layers(model)
        self._options = [Options(layer.self_attn.scaling, _window(layer.self_attn)) for layer in layers]
        self.windows = [options.window for options in self._options]
        self._layers = (abi.Layer * len(layers))(*map(self._layer, layers))
        self._head_size: int = layers[0].self_attn.head_dim
        self._struct = abi.Decoder(
            ctypes.addressof(self._layers), len(layers), self._norm(model.model.norm), self._matrix(model.lm_head)
        )
        self._caches: list[tuple[int, torch.Size, torch.dtype]] = []
        self._reserve(max_tokens)

    @torch.inference_mode()
    def __call__(self, token_ids: Tensor, layout: Layout, caches: Sequence[Tensor], logit_rows: Tensor) -> Tensor:
        """token_ids: [T]. caches: one a layer, shaped as for `Attend`. logit_rows: [R]. Returns float32 [R, vocab]."""
        tokens = Tokens.of(layout)
        count, rows = len(tokens.positions), logit_rows.numpy()
        if token_ids.shape != (count,):
            raise ValueError(f"the layout has {count} tokens, but the ids are {tuple(token_ids.shape)}")
        if rows.ndim != 1 or rows.dtype.kind != "i" or (rows.size and not 0 <= rows.min() <= rows.max() < count):
            raise ValueError(f"logit rows must be whole numbers from 0 to {count - 1}")
        self._bind(caches, tokens)
        if count > len(self._state):
            self._reserve(count)

        state = self._state[:count].copy_(self._embed(token_ids))
        cos, sin = (part.contiguous() for part in self._rotary(state, layout.positions[None]))
        ascending = np.unique(rows).astype(np.int64)
        wanted = tokens.select(ascending)
        logits = state.new_empty((len(ascending), self._struct.head.outputs))
        step = abi.Step(
            tokens.struct(), pointer(cos), pointer(sin), wanted.struct(), ascending.ctypes.data, pointer(logits)
        )
        self._kernels.baton_decode(byref(self._struct), byref(step), torch.get_num_threads())
        return logits if np.array_equal(rows, ascending) else logits[torch.from_numpy(ascending.searchsorted(rows))]

    def _bind(self, caches: Sequence[Tensor], tokens: Tokens) -> None:
        """Point each layer at its cache. They seldom change, so the full check is not repeated every step."""
        if len(caches) != len(self._layers):
            raise ValueError(f"expected {len(self._layers)} caches, got {len(caches)}")
        seen = [(cache.data_ptr(), cache.shape, cache.dtype) for cache in caches]
        if seen == self._caches and all(s[2] >= tokens.pages_needed and s[3] == tokens.page_size for _, s, _ in seen):
            return
        self._caches = []
        for layer, cache, options in zip(self._layers, caches, self._options, strict=True):
            layer.attention = describe(cache, layer.query.outputs // self._head_size, tokens, options)
            if (cache.shape[1], cache.shape[4]) != (layer.key.outputs // self._head_size, self._head_size):
                raise ValueError(f"a cache of {tuple(cache.shape)} does not fit the model's heads")
        self._caches = seen

    def _reserve(self, tokens: int) -> None:
        layer, hidden = self._layers[0], self._struct.head.inputs
        widths = {"state": hidden, "normed": hidden, "inner": max(layer.up.outputs for layer in self._layers)}
        widths |= dict.fromkeys(("queries", "attended"), layer.query.outputs)
        widths |= dict.fromkeys(("keys", "values"), layer.key.outputs)
        arena, line = Arena(16 << 20), CACHE_LINE // 4
        # An odd number of cache lines a row spreads a tile's rows over the cache's sets.
        self._buffers = {
            name: arena.zeros((tokens, (-(-width // line) | 1) * line), torch.float32) for name, width in widths.items()
        }
        for name, buffer in self._buffers.items():
            setattr(self._struct, name, abi.Rows(pointer(buffer), buffer.shape[1]))
        self._state = self._buffers["state"][:, :hidden]

    def _layer(self, layer: Any) -> abi.Layer:
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        norms = (layer.input_layernorm, *head_norms, layer.post_attention_layernorm)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
        linears = (*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        return abi.Layer(*map(self._norm, norms), *map(self._matrix, linears))

    def _norm(self, norm: Any) -> abi.Norm:
        if norm is None:
            return abi.Norm()
        weight = norm.weight.detach().float().contiguous()
        self._held.append(weight)
        return abi.Norm(pointer(weight), norm.variance_epsilon)

    def _matrix(self, linear: PackedLinear) -> abi.Matrix:
        self._held.append(linear.matrix)
        return linear.matrix.struct


def _layers(model: Any) -> list[Any]:
    return list(model.model.layers)[: model.config.num_hidden_layers]


def _window(attention: Any) -> int | None:
    """Mistral has one window for all layers, Qwen one a layer, and Llama ignores any in its config."""
    owner = attention.config if type(attention).__name__ == "MistralAttention" else attention
    return getattr(owner, "sliding_window", None)


def _is_expected(module: nn.Module, family: str) -> bool:
    kind = type(module)
    if kind is nn.Linear:
        return is_packable(module)
    stock = kind.__module__.startswith("transformers.") and kind.__name__.removeprefix(family) in (
        *PARTS,
        "SiLUActivation",
    )
    known = stock or kind in (PackedLinear, PackedEmbedding, nn.Embedding, nn.ModuleList, nn.SiLU)
    return known and not is_hooked(module)
