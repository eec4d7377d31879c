"""Runs a model once and watches its attention calls: configs name these things in too many ways.

The input is a few copies of one token, all at one position. A model fit for a flat batch treats them alike. One that
mixes neighbours outside attention, or counts positions itself, doesn't, and this shows it even in 16 bits.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from workers.model.probe import describe, sample_tokens

COPIES = 4
ALIKE = 0.02

# What paged attention honours, and what has no bearing on its result. Any other argument must be None or False.
KNOWN_ARGUMENTS = {"scaling", "sliding_window", "softcap", "s_aux", "dropout", "is_causal", "position_ids"}


class Misfit(Exception):
    """The paged runner can't run this model. The message says why."""


class WindowOnlyInCache(Misfit):
    """Under `generate()` such a model sees all of its prompt at first, and only a window from then on."""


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


@dataclass(frozen=True)
class Mask:
    """Stands in for a causal mask. A model that would alter its mask trips over this, as it should."""

    window: int | None


@torch.inference_mode()
def survey(model: Any, device: torch.device) -> list[Layer]:
    """Raises Misfit if the model asks anything of attention that paged attention doesn't do."""
    if not model._can_set_attn_implementation():
        raise Misfit("its attention does not go through transformers' AttentionInterface")
    layers: list[Layer] = []
    ids = torch.tensor([sample_tokens(model, 1, seed=0) * COPIES], device=device)
    ones = torch.ones_like(ids)  # as a mask, it stops transformers from taking the copies for packed sequences
    usual = model.config._attn_implementation
    try:
        model.set_attn_implementation("baton_survey")
        model(input_ids=ids, position_ids=ones, attention_mask=ones, use_cache=False, note=layers.append)
    except (Misfit, torch.AcceleratorError):
        raise
    except Exception as error:
        raise Misfit(f"it fails with its attention replaced ({describe(error)})") from error
    finally:
        model.set_attn_implementation(usual)
    if not layers:
        raise Misfit("it has no attention that can be replaced")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise Misfit("it takes no position_ids")
    return layers


def _mask(
    mask_function: Callable[..., Tensor], device: torch.device, local_size: int | None = None, **_: Any
) -> Mask | None:
    """transformers gives this the rule and the window that the model took from its config."""
    keys = torch.arange(COPIES, device=device)
    zero = keys.new_zeros(1)
    distance = keys[:, None] - keys
    causal = (distance >= 0) & (distance < (local_size or COPIES))
    return Mask(local_size) if (mask_function(zero, zero, keys[:, None], keys) == causal).all() else None


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    note: Callable[[Layer], None] | None = None,
    **asked: Any,
) -> tuple[Tensor, None]:
    if note is None:
        raise Misfit("it does not pass extra arguments on to its attention")
    given = {name for name, argument in asked.items() if argument is not None and argument is not False}
    if unknown := given - KNOWN_ARGUMENTS:
        raise Misfit(f"its attention takes {', '.join(sorted(unknown))}")
    if key.shape != value.shape:
        raise Misfit("its keys and values differ in size")
    if query.shape[0] != 1 or query.shape[2] != COPIES or key.shape[2] != COPIES:
        raise Misfit("it attends to more than its tokens")
    for each in (query.float(), key.float(), value.float()):
        if (each - each[:, :, :1]).norm() > ALIKE * each.norm():
            raise Misfit("a token's place in the batch matters to it")
    # The mask has the last word: some models pass no window although they have one, and some the reverse.
    if not isinstance(attention_mask, Mask):
        raise Misfit("its attention mask is neither causal nor a sliding window")
    note(Layer(key.shape[1], key.shape[3], key.dtype, key.device, attention_mask.window))
    return torch.zeros_like(query).transpose(1, 2), None


AttentionInterface.register("baton_survey", _attention)
AttentionMaskInterface.register("baton_survey", _mask)
