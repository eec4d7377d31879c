"""A decoder layer in few launches: ten for one of Qwen3's, in place of transformers' fifty.

It runs inside the model's own forward pass, so whatever isn't fused keeps transformers' code: the embeddings, the
rotary tables, the head, and any layer that computes something else.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor, nn

from workers.engine.kv_cache import PAGE_SIZE
from workers.model.backends.adapter_rows import adapted
from workers.model.backends.cuda import attention
from workers.model.backends.cuda.kernels import layer as kernels
from workers.model.backends.layout import AttentionOptions
from workers.model.backends.plain.forward import PagedPass
from workers.model.cache import head_size
from workers.model.decoder import Attention, DecoderLayer, GatedMLP, RMSNorm, is_hooked

log = logging.getLogger("baton")

HEADS_A_PROGRAM = 8
Rotation = tuple[Tensor, Tensor]  # cos and sin, each [1, T, columns]


class FusedLayer:
    """Use it only once `matches` has said yes: that also learns what the description can't tell."""

    def __init__(self, module: nn.Module, layer: DecoderLayer) -> None:
        self._module = module
        if not (isinstance(layer.attention, Attention) and layer.attention_norm and layer.mlp_norm):
            raise ValueError("it is not attention and an MLP, each after a norm")
        self._layer, self._attention = layer, layer.attention
        self._attention_norm, self._mlp_norm = layer.attention_norm, layer.mlp_norm
        self._qkv = _merged(layer.attention.qkv)
        self._mlp = layer.mlp if isinstance(layer.mlp, GatedMLP) else None
        self._gate_up = _merged(self._mlp.gate_up) if self._mlp else None
        self._turns = 1  # how many of a head's dimensions each column of the rotary tables turns
        self._options = AttentionOptions(scale=1)

    def __call__(self, hidden: Tensor, *, paged: PagedPass, position_embeddings: Rotation, **_: Any) -> Tensor:
        layer, _kernel, cache, layout = paged.next_layer()
        with torch.cuda.device_of(hidden):
            query = self.project(hidden[0], position_embeddings, cache, layout.slots)
            attention.read(query, cache, layout, self._options._replace(window=layer.window), result=query)
            return self.finish(hidden[0], query)[None]

    def matches(self, usual: Callable[..., Any], hidden: Tensor, arguments: dict[str, Any]) -> bool:
        """Whether it computes what the module's `usual` forward does, given what the model would give that.

        The two halves round attention are compared apart, on noise, which shows far smaller faults than logits do.
        """
        random = torch.Generator().manual_seed(0)
        # Small, so that what the layer adds is not lost in the rounding of what it adds it to.
        hidden = (0.02 * torch.randn(hidden.shape, generator=random)).to(hidden.device, hidden.dtype)
        calls: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            self._options = options
            calls.append((query, key, value, torch.randn(query.shape, generator=random).to(query.device, query.dtype)))
            return calls[-1][3].clone()

        output = usual(hidden.clone(), **arguments | {"paged": attend})
        if len(calls) != 1 or not isinstance(output, Tensor) or "position_embeddings" not in arguments:
            return False
        *heads, attended = calls[0]
        with torch.cuda.device_of(hidden):
            for self._turns in (1, 2, 0):  # gpt-oss needs the second, and some of SmolLM3's layers the third
                if self._projects(hidden[0], arguments["position_embeddings"], *heads):
                    break
            else:
                return False
            # The median, since rounding can send a token to another expert.
            if self._mlp and not _is_close(_errors(self.finish(hidden[0], attended), output[0]).median(), hidden):
                self._mlp = None
            return _is_close(_errors(self.finish(hidden[0], attended), output[0]).median(), hidden)

    def _projects(self, hidden: Tensor, rotation: Rotation, query: Tensor, key: Tensor, value: Tensor) -> bool:
        tokens, kv_heads, size = key.shape
        cache = key.new_zeros(2, kv_heads, -(-tokens // PAGE_SIZE), PAGE_SIZE, size)
        try:
            own = self.project(hidden, rotation, cache, torch.arange(tokens, device=hidden.device))
        except ValueError as error:
            log.debug("A layer is not fused: %s", error)
            return False
        keys, values = cache.flatten(2, 3)[:, :, :tokens].transpose(1, 2)
        pairs = (own, query), (keys, key), (values, value)
        return own.shape == query.shape and all(_is_close(_errors(*pair).max(), hidden) for pair in pairs)

    def project(self, hidden: Tensor, rotation: Rotation, cache: Tensor, slots: Tensor) -> Tensor:
        """Stores the keys and values, and returns the queries."""
        mixer, (_, kv_heads, pages, page_size, width), size = self._attention, cache.shape, head_size(cache)
        qkv = self._qkv(_norm(self._attention_norm, hidden)[0]).contiguous()
        heads = qkv.shape[1] // size - 2 * kv_heads
        cos, sin = (each.contiguous() for each in rotation) if self._turns else (None, None)
        table = 0 if cos is None else cos.shape[-1]
        turned = self._turns * table
        norms = [each.weight for each in (mixer.query_norm, mixer.key_norm) if each]
        if heads < 1 or qkv.shape[1] % size or [each.shape for each in norms] not in ([], [(size,)] * 2):
            raise ValueError("its projections or its heads' norms have other sizes")
        if cos is not None and (cos.shape != (1, len(hidden), table) or turned > size or turned % 2):
            raise ValueError("its rotary tables have another shape")
        query = qkv.new_empty(len(hidden), heads, size)
        kernels.rotate_and_store[len(hidden), -(-(heads + 2 * kv_heads) // HEADS_A_PROGRAM)](
            *(qkv, *(norms or (None, None)), cos, sin, query, cache, slots, pages * page_size),
            *((mixer.query_norm.epsilon, mixer.query_norm.offset) if mixer.query_norm else (0.0, 0.0)),
            HEADS=heads,
            KV_HEADS=kv_heads,
            SIZE=size,
            PADDED_SIZE=triton.next_power_of_2(size),
            WIDTH=width,
            PAGE_SIZE=page_size,
            TURNED=turned,
            TABLE=table,
            TILE=HEADS_A_PROGRAM,
            enable_fp_fusion=True,
        )
        return query

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        layer = self._layer
        update = layer.attention.output(attended.flatten(1))
        if layer.attention_out_norm:
            update, _ = _norm(layer.attention_out_norm, update)
        normed, hidden = _norm(self._mlp_norm, hidden, update)
        if self._mlp and self._gate_up:
            inner, down = _activate(self._gate_up(normed), self._mlp.activation), self._mlp.down
            if _is_plain(down) and down.bias is None and not layer.mlp_out_norm:
                return hidden.addmm_(inner, down.weight.T)  # the product adds the residual
            update = down(inner)
        else:
            update = self._module.mlp(normed[None])  # type: ignore[operator]
            update = (update[0] if isinstance(update, tuple) else update)[0]  # some give their router's scores too
        return hidden.add_(_norm(layer.mlp_out_norm, update)[0] if layer.mlp_out_norm else update)


def _norm(norm: RMSNorm, x: Tensor, addend: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The norm of x + addend, and that sum."""
    x, width = x.contiguous(), x.shape[1]
    if norm.weight.shape != (width,) or (addend is not None and addend.shape != x.shape):
        raise ValueError("a norm has another size")
    result, total = torch.empty_like(x), x if addend is None else torch.empty_like(x)
    kernels.norm[(len(x),)](
        *(x, None if addend is None else addend.contiguous(), total, norm.weight, result, norm.epsilon, norm.offset),
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        num_warps=min(max(triton.next_power_of_2(width) // 512, 1), 16),
        enable_fp_fusion=True,
    )
    return result, total


def _activate(gate_up: Tensor, activation: str) -> Tensor:
    width, tile = gate_up.shape[1] // 2, 1024
    result = gate_up.new_empty(len(gate_up), width)
    kernels.activate[len(gate_up), -(-width // tile)](
        gate_up.contiguous(), result, WIDTH=width, GELU=activation == "gelu", TILE=tile, enable_fp_fusion=True
    )
    return result


def _merged(modules: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    """One product for several. The modules keep views of the merged weights, so no memory is added."""
    if len(modules) == 1:
        return modules[0]  # type: ignore[no-any-return]
    if not all(map(_is_plain, modules)) or len({module.bias is None for module in modules}) > 1:
        return lambda x: torch.cat([module(x) for module in modules], -1)  # quantised, say
    weight = torch.cat([module.weight for module in modules])
    bias = None if modules[0].bias is None else torch.cat([module.bias for module in modules])
    for module, part in zip(modules, weight.split([len(module.weight) for module in modules]), strict=True):
        module.weight = nn.Parameter(part, requires_grad=False)
    torch.cuda.empty_cache()  # the old weights' blocks are too small for the next layer's merged ones
    return lambda x: adapted(modules, x, F.linear(x, weight, bias))


def _is_plain(module: Any) -> bool:
    return type(module) is nn.Linear and not is_hooked(module) and not hasattr(module.weight, "__tensor_flatten__")


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For each token, as a share of its size."""
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    errors: Tensor = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)
    return errors


def _is_close(error: Tensor, hidden: Tensor) -> bool:
    return float(error) <= max(1e-4, 4 * torch.finfo(hidden.dtype).eps)
