"""Hooks on the functions that transformers' recurrent mixers share, so that a family needs no code of its own.

Each family's file has its own copy of them, and hands them the model's extra arguments. A call that brings `paged`
goes to that object's `convolve` or `scan`, and any other call to transformers.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from workers.model.backends.plain.recurrence import Scan


class Mixing(Protocol):
    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor: ...

    def scan(self, scan: Scan) -> Tensor: ...


def hook_mixers(model: nn.Module) -> None:
    for file in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name, own in HOOKS.items():
            usual = getattr(file, name, None)
            if usual and getattr(usual, "func", None) is not _either:
                setattr(file, name, partial(_either, own, usual))


def _either(own: Callable[..., Any], usual: Callable[..., Any], *inputs: Any, **arguments: Any) -> Any:
    return (own if "paged" in arguments else usual)(*inputs, **arguments)


def _convolution(
    conv1d: nn.Conv1d, x: Tensor, cache: None, layer_idx: int, activation: str | None = None, *, paged: Mixing, **_: Any
) -> Tensor:
    """x: [1, channels, T]"""
    if conv1d.dilation != (1,) or conv1d.kernel_size[0] < 2:
        raise ValueError("its convolution is dilated, or only one token wide")
    silu = activation in ("silu", "swish")
    result = paged.convolve(x[0].T, conv1d.weight[:, 0], conv1d.bias, silu).T[None]
    return result if silu or activation is None else ACT2FN[activation](result)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *, paged: Mixing, **asked: Any
) -> tuple[Tensor, None]:
    if not asked.get("use_qk_l2norm_in_kernel"):
        raise ValueError("its delta rule leaves its keys as they are")
    return paged.scan(Scan(query[0], key[0], value[0], g[0], beta[0], delta=True))[None], None


def _mamba2(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *, paged: Mixing, **asked: Any) -> Tensor:
    """x: [1, T, heads, size]. The result is float32."""
    if (bias := asked.get("dt_bias")) is not None:
        dt = dt + bias.to(dt.dtype)
    dt = (F.softplus(dt) if asked.get("dt_softplus") else dt).clamp(*asked.get("dt_limit", (0, None))).float()[0]
    x = x.float()
    result = paged.scan(Scan(C[0], B[0], x[0], A * dt, dt, delta=False))[None]
    return result if (skip := asked.get("D")) is None else result + skip[..., None] * x


HOOKS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
}
