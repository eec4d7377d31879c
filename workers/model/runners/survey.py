"""Runs a model once and watches its attention and its recurrent mixers: configs name these things in too many ways.

The input is a few copies of one token, all at one position. A model fit for a flat batch treats them alike. One that
mixes neighbours outside attention, or counts positions itself, doesn't, and this shows it even in 16 bits.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from workers.model import latent, traits
from workers.model.backends.plain.mixers import hook_mixers
from workers.model.backends.plain.recurrence import Scan
from workers.model.cache import LayerCache
from workers.model.probe import describe, sample_tokens

COPIES = 4
ALIKE = 0.02

# What paged attention honours, and what has no bearing on its result. Any other argument must be None or False.
KNOWN_ARGUMENTS = {"scaling", "sliding_window", "softcap", "s_aux", "dropout", "is_causal", "position_ids"}


class NotPageable(Exception):
    """The paged runner can't run this model. The message says why."""


class WindowOnlyInCache(NotPageable):
    """Under `generate()` such a model sees all of its prompt at first, and only a window from then on."""


@dataclass(frozen=True)
class CausalMask:
    """Stands in for a causal mask. A model that would alter its mask trips over this, as it should."""

    window: int | None


class Notes:
    """The layers so far. It stands in for recurrent mixers, with results that each depend on one token alone."""

    def __init__(self, poisons: bool = False) -> None:
        self.layers: list[LayerCache] = []
        self._given: dict[int, tuple[Tensor, Tensor]] = {}
        self._poisons = poisons

    def note(self, layer: LayerCache, key: Tensor, value: Tensor) -> None:
        sources = (index for index, (keys, values) in self._given.items() if keys is key and values is value)
        self.layers.append(replace(layer, source=next(sources, None)))
        self._given[len(self.layers) - 1] = key, value

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        channels, width = weight.shape
        self.layers.append(LayerCache("convolution", 1, channels, torch.float32, device=x.device, key_size=width - 1))
        return torch.cat([x[:1] * torch.nan, x[1:]]) if self._poisons else x

    def scan(self, scan: Scan) -> Tensor:
        (_, heads, size), keys = scan.value.shape, scan.key.shape[2]
        self.layers.append(LayerCache("recurrent", heads, size, torch.float32, device=scan.key.device, key_size=keys))
        return torch.zeros_like(scan.value)


class ShapesOnly(TorchFunctionMode):
    """Linear layers give zeros. That will do to list a model's layers, if it has passed the survey before."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1:
            return args[0].new_zeros(*args[0].shape[:-1], *args[1].shape[:-1])
        return func(*args, **kwargs or {})


@torch.inference_mode()
def survey(model: Any, device: torch.device) -> list[LayerCache]:
    """Raises NotPageable if the model asks anything of attention that paged attention doesn't do."""
    if not model._can_set_attn_implementation():
        raise NotPageable("its attention does not go through transformers' AttentionInterface")
    latent.keep_compressed(model)
    hook_mixers(model)
    # A recurrence that follows a convolution may be too faint to make the copies differ. But it hands on a NaN.
    logits = _run(model, device, notes := Notes(poisons=True))
    if any(layer.has_state for layer in notes.layers):
        if logits[1:].isnan().any():
            raise NotPageable("its recurrence is neither a gated delta rule nor Mamba-2")
        _run(model, device, Notes())
    elif traits.is_hybrid(model.config):
        raise NotPageable("its recurrent layers don't go through the functions that transformers' mixers share")
    if all(layer.has_state for layer in notes.layers):
        raise NotPageable("it has no attention that can be replaced")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise NotPageable("it takes no position_ids")
    return notes.layers


def _run(model: Any, device: torch.device, notes: Notes) -> Tensor:
    """The logits of the copies."""
    arguments = inspect.signature(model.forward).parameters
    # As the paged runner asks. Given a count of rows, Gemma 4 would cut its masks to them.
    rows = {"logits_to_keep": torch.arange(COPIES, device="cpu")} if "logits_to_keep" in arguments else {}
    ids = torch.tensor([sample_tokens(model, 1, seed=0) * COPIES], device=device)
    ones = torch.ones_like(ids)  # as a mask, it stops transformers from taking the copies for packed sequences
    usual = model.config._attn_implementation
    try:
        model.set_attn_implementation("baton_survey")
        inputs = {"input_ids": ids, "position_ids": ones, "attention_mask": ones, "use_cache": False}
        logits: Tensor = model(**inputs, paged=notes, **rows).logits[0]
    except (NotPageable, torch.AcceleratorError):
        raise
    except Exception as error:
        raise NotPageable(f"it fails with its attention replaced ({describe(error)})") from error
    finally:
        model.set_attn_implementation(usual)
    return logits


def _mask(
    mask_function: Callable[..., Tensor], device: torch.device, local_size: int | None = None, **_: Any
) -> CausalMask | None:
    """transformers gives this the rule and the window that the model took from its config."""
    keys = torch.arange(COPIES, device=device)
    zero = keys.new_zeros(1)
    distance = keys[:, None] - keys
    causal = (distance >= 0) & (distance < (local_size or COPIES))
    return CausalMask(local_size) if (mask_function(zero, zero, keys[:, None], keys) == causal).all() else None


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    paged: Notes | None = None,
    **asked: Any,
) -> tuple[Tensor, None]:
    if paged is None:
        raise NotPageable("it does not pass extra arguments on to its attention")
    given = {name for name, argument in asked.items() if argument is not None and argument is not False}
    if unknown := given - KNOWN_ARGUMENTS:
        raise NotPageable(f"its attention takes {', '.join(sorted(unknown))}")
    if latent.is_latent(module):
        if (
            key.shape[1] != 1
            or key.shape[-1] != module.kv_lora_rank
            or getattr(module.kv_b_proj, "bias", None) is not None
        ):
            raise NotPageable("its latent attention is of another form")
    elif key.shape != value.shape:
        raise NotPageable("its keys and values differ in size")
    if query.shape[0] != 1 or query.shape[2] != COPIES or key.shape[2] != COPIES:
        raise NotPageable("it attends to more than its tokens")
    for each in (query.float(), key.float(), value.float()):
        if (each - each[:, :, :1]).norm() > ALIKE * each.norm():
            raise NotPageable("a token's place in the batch matters to it")
    # The mask has the last word: some models pass no window although they have one, and some the reverse.
    if not isinstance(attention_mask, CausalMask):
        raise NotPageable("its attention mask is neither causal nor a sliding window")
    size = key.shape[3]
    layer = LayerCache("kv", key.shape[1], size, key.dtype, attention_mask.window, key.device)
    if latent.is_latent(module):
        layer, size = replace(layer, kind="latent", head_size=size + value.shape[3], rank=size), module.v_head_dim
    paged.note(layer, key, value)
    return query.new_zeros(1, COPIES, query.shape[1], size), None


AttentionInterface.register("baton_survey", _attention)
AttentionMaskInterface.register("baton_survey", _mask)
