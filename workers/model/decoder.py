"""A decoder's layers, described by what they compute and with no device in it. Back ends fuse their steps from this.

A layer is described from its parts, whatever its family, so a back end must still check what it fuses against it.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A layer's norms by name: before and after its attention, then before and after its MLP. The first that fits is taken.
NORM_NAMES = (
    ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    ("input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm"),
    ("input_layernorm", None, "post_attention_layernorm", None),
    (None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
)


class Unrecognised(Exception):
    """The model is not such a decoder. The message says why."""


@dataclass(frozen=True)
class RMSNorm:
    """x / rms(x) * (weight + offset), for each part of x that is as long as the weight."""

    weight: Tensor
    epsilon: float
    offset: float = 0


@dataclass(frozen=True)
class Rotation:
    """RoPE on a head's first 2 * `pairs` numbers. Each is paired with the one `pairs` on, or with its neighbour."""

    table: int  # which of the stack's `rotaries`
    pairs: int
    neighbours: bool = False
    step: int = 1  # pair i's angle is in column i * step of the table


@dataclass(frozen=True)
class Attention:
    """Causal attention. Queries and keys are normalised, if there are such norms, and then rotated."""

    qkv: tuple[nn.Module, ...]  # side by side, their outputs are the queries, the keys and the values
    output: nn.Module
    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    gated: bool = False  # each query is followed by a gate, whose sigmoid multiplies that head's result
    # The parts don't show the rest, which `recognise` learns:
    head_size: int = 0
    rotation: Rotation | None = None
    scale: float = 1  # these three are as in `AttentionOptions`
    softcap: float | None = None
    sinks: Tensor | None = None


@dataclass(frozen=True)
class DeltaNet:
    """The gated delta rule, as `Scan` has it. Its result is output(norm(each head) * silu(gate(x)))."""

    qkv: nn.Module  # its outputs are convolved, and go through SiLU
    taps: Tensor  # [channels, width]
    rate: nn.Module  # before a sigmoid
    decay: nn.Module  # log_decay = decay_scale * softplus(decay(x) + decay_bias)
    decay_scale: Tensor
    decay_bias: Tensor
    groups: int
    key_size: int
    norm: RMSNorm
    gate: nn.Module
    output: nn.Module


@dataclass(frozen=True)
class GatedMLP:
    """down(activation(gate(x)) * up(x))"""

    gate_up: tuple[nn.Module, ...]  # side by side, as above
    down: nn.Module
    activation: Literal["silu", "gelu"]  # GELU in its tanh form


@dataclass(frozen=True)
class SharedExpert:
    """sigmoid(gate(x)) * mlp(x), for every token."""

    gate: nn.Module
    mlp: GatedMLP | nn.Module


@dataclass(frozen=True)
class Mixture:
    """The `top_k` likeliest experts by softmax(router @ x), weighted by that. Each is an MLP gated with SiLU."""

    router: Any  # the module, which has a `weight`
    experts: Any  # the module, which has the stacks of `experts.py`
    shared: SharedExpert | None = None
    top_k: int = 0  # `recognise` learns these two
    normalises: bool = False  # whether the chosen experts' weights are made to add up to 1


@dataclass(frozen=True)
class DecoderLayer:
    """x += attention(attention_norm(x)), and then x += mlp(mlp_norm(x)). Some normalise or scale each update.

    Projections are the model's own modules: each back end decides which of them it can read.
    """

    attention_norm: RMSNorm | None
    attention: Attention | DeltaNet  # the second only in a `DecoderStack`
    mlp_norm: RMSNorm | None
    mlp: GatedMLP | Mixture | nn.Module  # any other can only be called
    attention_out_norm: RMSNorm | None = None
    mlp_out_norm: RMSNorm | None = None
    update_scale: float = 1


@dataclass(frozen=True)
class DecoderStack:
    """A whole model, with nothing before, between or after its parts."""

    embedding: nn.Module
    layers: list[DecoderLayer]
    norm: RMSNorm
    head: nn.Module
    embedding_scale: float = 1
    # `recognise` learns the rest:
    rotaries: Sequence[Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = ()  # (hidden, positions) -> (cos, sin)
    logit_scale: float = 1
    logit_cap: float | None = None  # scaled logits become cap * tanh(logit / cap)


def describe_layers(model: Any) -> dict[nn.Module, DecoderLayer | None]:
    """Each module that looks like a decoder's layer, with None if it can't be described."""
    # A short check would never reach a limit on the activations, so the config must tell of one.
    stated = " ".join(name for name, value in model.config.get_text_config().to_dict().items() if value)
    found: dict[nn.Module, DecoderLayer | None] = {}
    for module in model.get_decoder().modules():
        if hasattr(module, "self_attn"):
            found[module] = None
            with suppress(Unrecognised):
                layer = None if re.search("clip|clamp", stated) else describe_layer(module)
                found[module] = replace(layer, mlp=module.mlp) if layer and "_limit" in stated else layer
    return found


def describe_layer(module: Any) -> DecoderLayer:
    """Raises Unrecognised. It may be asked before or after the weights are packed."""
    try:
        recurrent = hasattr(module, "linear_attn")
        mixer = module.linear_attn if recurrent else module.self_attn
        attention = _delta_net(mixer) if recurrent else _attention(mixer)
        if _is_replaced(module) or is_hooked(mixer):  # a pipeline's hooks on the layer itself still run
            raise Unrecognised("a layer is altered")
        if not (names := next((row for row in NORM_NAMES if all(hasattr(module, n) for n in row if n)), None)):
            raise Unrecognised("its layers have other norms")
        first, second, third, fourth = (_norm(getattr(module, name)) if name else None for name in names)
        mlp = _mlp(module.block_sparse_moe if hasattr(module, "block_sparse_moe") else module.mlp)
        return DecoderLayer(first, attention, third, mlp, second, fourth, getattr(module, "residual_multiplier", 1))
    except AttributeError as error:
        raise Unrecognised(f"a layer has no {error.name}") from None


def _attention(mixer: Any) -> Attention:
    qkv = (mixer.qkv_proj,) if hasattr(mixer, "qkv_proj") else (mixer.q_proj, mixer.k_proj, mixer.v_proj)
    normed = hasattr(mixer, "q_norm") and not isinstance(mixer.q_norm, nn.Identity | None)
    query_norm, key_norm = (_norm(mixer.q_norm), _norm(mixer.k_norm)) if normed else (None, None)
    return Attention(qkv, mixer.o_proj, query_norm, key_norm)


def _norm(module: Any) -> RMSNorm:
    weight = module.weight
    if is_hooked(module) or weight is None or weight.ndim != 1 or getattr(module, "bias", None) is not None:
        raise Unrecognised(f"a {type(module).__name__} is altered, or is no RMS norm")
    if weight.is_meta:  # a plan has no weights to try it on
        return RMSNorm(weight, 0)
    added = (module(torch.ones_like(weight)) - weight).detach().float().nan_to_num()  # ones are their own RMS norm
    offset = round(float(added.mean()))
    epsilon = getattr(module, "variance_epsilon", None) or module.eps
    if epsilon is None or (added - offset).norm() > 0.02 * (weight.detach().float() + offset).norm():
        raise Unrecognised(f"a {type(module).__name__} is no RMS norm with a stated epsilon")
    return RMSNorm(weight, float(epsilon), float(offset))


def _mlp(module: Any) -> GatedMLP | nn.Module:
    names = ["gate_up_proj"] if hasattr(module, "gate_up_proj") else ["gate_proj", "up_proj"]
    parts: list[Any] = [getattr(module, name, None) for name in (*names, "down_proj")]
    activation: Any = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
    if all(isinstance(each, nn.Module) for each in (*parts, activation)) and not activation.state_dict():
        x = torch.linspace(-4, 4, 33, device="cpu")
        if not is_hooked(module) and torch.allclose(activation(x), F.silu(x), atol=1e-5):
            return GatedMLP(tuple(parts[:-1]), parts[-1], "silu")
        if not is_hooked(module) and torch.allclose(activation(x), F.gelu(x, approximate="tanh"), atol=1e-5):
            return GatedMLP(tuple(parts[:-1]), parts[-1], "gelu")
    return module  # type: ignore[no-any-return]


def outline(model: Any) -> DecoderStack:
    """What a whole model's parts suggest, which `recognise` must bear out. Raises Unrecognised."""
    body = model.get_decoder()
    try:
        layers = [_with_mixture(describe_layer(each)) for each in body.layers]
        ends = _norm(body.norm), model.lm_head, getattr(body, "embedding_multiplier", 1)
        return DecoderStack(body.embed_tokens, layers, *ends)
    except AttributeError as error:
        raise Unrecognised(f"it has no {error.name}") from None


def looks_fusable(model: Any) -> bool:
    """For a plan, whose model has no weights."""
    with suppress(Unrecognised):
        return bool(outline(model))
    return False


def _delta_net(mixer: Any) -> DeltaNet:
    if is_hooked(mixer.norm) or is_hooked(mixer.conv1d):
        raise Unrecognised("a recurrent layer is altered")
    return DeltaNet(
        qkv=mixer.in_proj_qkv,
        taps=mixer.conv1d.weight[:, 0],
        rate=mixer.in_proj_b,
        decay=mixer.in_proj_a,
        decay_scale=-mixer.A_log.float().exp(),
        decay_bias=mixer.dt_bias,
        groups=mixer.num_k_heads,
        key_size=mixer.head_k_dim,
        norm=RMSNorm(mixer.norm.weight, mixer.norm.variance_epsilon),
        gate=mixer.in_proj_z,
        output=mixer.out_proj,
    )


def _with_mixture(layer: DecoderLayer) -> DecoderLayer:
    block: Any = layer.mlp
    if isinstance(block, GatedMLP):
        return layer
    if not hasattr(block, "experts"):
        raise Unrecognised("its MLP is not gated with SiLU or tanh GELU")
    mixture = Mixture(block.router if hasattr(block, "router") else block.gate, block.experts)
    if hasattr(block, "shared_expert"):
        mixture = replace(mixture, shared=SharedExpert(block.shared_expert_gate, _mlp(block.shared_expert)))
    # A small bias on the router's choice would change too few choices for any trial to see.
    others = [name for name in block.state_dict() if not name.startswith(("experts.", "shared_expert"))]
    if others not in (["gate.weight"], ["router.weight"]) or mixture.experts.has_bias or not mixture.experts.has_gate:
        raise Unrecognised("its mixture of experts has other parts")
    return replace(layer, mlp=mixture)


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or _is_replaced(module))


def _is_replaced(module: nn.Module) -> bool:
    """Whether its `forward` is not its class's. accelerate leaves one behind that is, when it removes its hooks."""
    return getattr(module.forward, "__func__", None) is not type(module).forward


def has_experts(model: nn.Module) -> bool:
    return any("expert" in name for name, _ in model.named_modules())
