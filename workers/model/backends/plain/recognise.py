"""Recognises a decoder by what it computes. The description is run beside a `Tape`, and must give each part its input.

That is exact to float32 in a model of any type, where a probe of 16-bit logits must allow for 15%.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workers.model.backends.plain.tape import HUGE_LOGIT, SMALL_LOGIT, TOKENS, Tape
from workers.model.decoder import (
    Attention,
    DecoderLayer,
    DecoderStack,
    DeltaNet,
    GatedMLP,
    Mixture,
    RMSNorm,
    Rotation,
    Unrecognised,
    is_hooked,
    outline,
)

TOLERANCE = 0.005  # of a token's size. Some models round to their own 16 bits on the way


@torch.inference_mode()
def recognise(model: Any, context: int) -> DecoderStack:
    """The whole description of a model on the CPU. Raises Unrecognised."""
    for name, module in model.named_modules():
        if is_hooked(module):  # a fused step would not call it
            raise Unrecognised(f"{name or 'the model'} is a {type(module).__name__} that is altered")
    stack = outline(model)
    tape = Tape(model, stack, context)
    rotary = getattr(model.get_decoder(), "rotary_emb", None)
    stack = replace(stack, rotaries=[partial(_angles, rotary, *each) for each in tape.rotary_arguments])
    try:
        return Replay(tape, stack).run()
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise Unrecognised("its parts have other shapes") from error


class Replay:
    """The description in plain torch. Each method checks a part, and returns its result and what was learnt of it."""

    def __init__(self, tape: Tape, stack: DecoderStack) -> None:
        self._tape, self._stack = tape, stack
        self._hidden = tape.take(stack.embedding)[1] * stack.embedding_scale
        self._tables = [rotary(self._hidden, tape.positions) for rotary in stack.rotaries]

    def run(self) -> DecoderStack:
        stack, logits = self._stack, self._tape.logits
        layers = [self._layer(layer) for layer in stack.layers]
        raw = self._through(stack.head, _normed(stack.norm, self._hidden), "its last layer or norm")
        scale, cap = float(f"{logits[0, 0] / SMALL_LOGIT:.6g}"), float(logits[0, 1])
        capped = cap < scale * HUGE_LOGIT / 2
        expected = cap * torch.tanh(scale * raw / cap) if capped else scale * raw
        _require(_same(logits, expected) and self._tape.is_spent, "its head")
        return replace(stack, layers=layers, logit_scale=scale, logit_cap=cap if capped else None)

    def _layer(self, layer: DecoderLayer) -> DecoderLayer:
        mixer, mlp, x = layer.attention, layer.mlp, _normed(layer.attention_norm, self._hidden)
        mixed, mixer = (self._delta_net(mixer, x), mixer) if isinstance(mixer, DeltaNet) else self._attention(mixer, x)
        update = self._through(mixer.output, mixed, "its attention")
        self._hidden = self._hidden + layer.update_scale * _normed(layer.attention_out_norm, update)
        x = _normed(layer.mlp_norm, self._hidden)
        update, mlp = self._mixture(mlp, x) if isinstance(mlp, Mixture) else (self._mlp(mlp, x), mlp)
        self._hidden = self._hidden + layer.update_scale * _normed(layer.mlp_out_norm, update)
        return replace(layer, attention=mixer, mlp=mlp)

    def _attention(self, mixer: Attention, x: Tensor) -> tuple[Tensor, Attention]:
        qkv = torch.cat([self._through(module, x) for module in mixer.qkv], 1)
        (query, key, value, options), attended = self._tape.take("attention")
        (_, heads, size), width = query.shape, key[0].numel()
        queries, keys, values = qkv.split([qkv.shape[1] - 2 * width, width, width], 1)
        if gated := queries.shape[1] == 2 * heads * size:
            queries, gates = queries.view(TOKENS, heads, 2, size).unbind(2)
            attended = attended * gates.sigmoid()
        plain = torch.cat([_normed(mixer.query_norm, queries.flatten(1)), _normed(mixer.key_norm, keys)], 1)
        _require(_same(value, values), "its attention")
        rotation = self._rotation(plain.view(TOKENS, -1, size), torch.cat([query, key], 1))
        sinks = None if options.sinks is None else options.sinks.float().contiguous()
        learnt = {"scale": options.scale, "softcap": options.softcap, "sinks": sinks, "rotation": rotation}
        return attended, replace(mixer, gated=gated, head_size=size, **learnt)

    def _rotation(self, heads: Tensor, turned: Tensor) -> Rotation | None:
        for table, (cos, sin) in enumerate(self._tables):
            columns = cos.shape[-1]  # most tables have each angle twice
            for pairs, step in ((columns // 2, 1), (columns // 2, 2), (columns, 1)):
                for rotation in (Rotation(table, pairs, neighbours, step) for neighbours in (False, True)):
                    if 2 * pairs <= heads.shape[2] and _same(turned, _rotated(heads, rotation, cos[0], sin[0])):
                        return rotation
        _require(_same(turned, heads), "what it does to its queries and keys")
        return None

    def _delta_net(self, net: DeltaNet, x: Tensor) -> Tensor:
        qkv, gate, rate, decay = (self._through(module, x) for module in (net.qkv, net.gate, net.rate, net.decay))
        (given, taps, bias, silu), convolved = self._tape.take("convolution")
        (*scanned, delta), result = self._tape.take("scan")
        keys = net.groups * net.key_size
        expected = [*convolved.tensor_split([keys, 2 * keys], 1)]
        expected += [net.decay_scale * F.softplus(decay + net.decay_bias), rate.sigmoid()]
        usual = silu and delta and bias is None and torch.equal(taps, net.taps)
        _require(usual and all(map(_same, [given, *scanned], [qkv, *expected])), "its recurrence")
        return _normed(net.norm, result.flatten(1)) * F.silu(gate)

    def _mlp(self, mlp: GatedMLP | nn.Module, x: Tensor) -> Tensor:
        if not isinstance(mlp, GatedMLP):
            raise Unrecognised("its shared expert is not gated with SiLU or tanh GELU")
        gate_up = torch.cat([self._through(module, x) for module in mlp.gate_up], 1)
        return self._through(mlp.down, _gated(gate_up, mlp.activation), "its MLP")

    def _mixture(self, mixture: Mixture, x: Tensor) -> tuple[Tensor, Mixture]:
        (given, chosen, shares), result = self._tape.take(mixture.experts)
        likely = F.linear(x, self._tape.routers[mixture.router]).softmax(1)
        kept, best = likely.topk(chosen.shape[1])
        normalises = _same(shares.sum(1), torch.ones_like(kept[:, 0]))
        expected = torch.zeros_like(likely).scatter(1, best, kept / kept.sum(1, keepdim=True) if normalises else kept)
        _require(_same(given, x) and _same(torch.zeros_like(likely).scatter(1, chosen, shares), expected), "its router")
        inner, experts = self._tape.noise(64), mixture.experts
        _require(_same(experts._apply_gate(inner), _gated(inner)) and not experts.has_post_expert_norm, "an expert")
        if shared := mixture.shared:
            result = result + self._through(shared.gate, x).sigmoid() * self._mlp(shared.mlp, x)
        return result, replace(mixture, top_k=chosen.shape[1], normalises=normalises)

    def _through(self, module: nn.Module, x: Tensor, maker: str = "what joins its layers' parts") -> Tensor:
        """A projection's result, if x is what it was given."""
        (given,), result = self._tape.take(module)
        _require(_same(given, x), maker)
        return result


def _angles(rotary: Any, more: tuple[Any, ...], named: dict[str, Any], hidden: Tensor, positions: Tensor) -> Any:
    return rotary(hidden, positions, *more, **named)


def _normed(norm: RMSNorm | None, x: Tensor) -> Tensor:
    if norm is None:
        return x
    size = len(norm.weight)
    return F.rms_norm(x.reshape(TOKENS, -1, size), [size], norm.weight.float() + norm.offset, norm.epsilon).flatten(1)


def _rotated(heads: Tensor, rotation: Rotation, cos: Tensor, sin: Tensor) -> Tensor:
    pairs, result = rotation.pairs, heads.clone()
    cos, sin = (each[:, None, :: rotation.step][..., :pairs] for each in (cos, sin))
    turned = result[..., : 2 * pairs]
    low, high = (turned[..., ::2], turned[..., 1::2]) if rotation.neighbours else turned.chunk(2, -1)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    return result


def _gated(gate_up: Tensor, activation: str = "silu") -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


def _same(actual: Tensor, expected: Tensor) -> bool:
    if actual.numel() != expected.numel():
        return False
    actual, expected = (each.reshape(TOKENS, -1).double() for each in (actual, expected))
    return bool(((actual - expected).norm(dim=1) <= TOLERANCE * expected.norm(dim=1)).all())


def _require(fits: bool, part: str) -> None:
    if not fits:
        raise Unrecognised(f"{part} is not of a form that the fused step knows")
