"""Checks a faster way of running a model against the model's own forward pass.

reference = take_reference(model, device, context)  # before anything is packed or swapped
fault = probe(reference, runner.logits)  # for any candidate, as often as needed
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.attention.layout import Span

Logits = Callable[[list[int], list[Span], list[int]], Tensor]  # as PagedRunner.logits

# Each sequence's pages, out of order on purpose, and its length after each step. So the steps are: prompts
# together; a decode beside chunks that cross a page's edge; decodes alone.
PAGES = ([3], [5, 1], [2, 4])
STOPS = ((4, 5, 6), (9, 19, 20), (7, 16, 17))
PROBE_PAGES = 5
LONG_TOKENS, LONG_PAGES = 300, 19  # enough for the Triton kernel's wide tiles, and for it to split a decode

# Errors as a share of the spread of the logits. See docs/models.md for what rounding alone gives.
FINE = 0.002
COARSE = 0.15


@dataclass(frozen=True)
class Reference:
    tokens: list[list[int]]
    logits: list[Tensor]  # for each sequence, [its length, vocabulary] on the CPU
    coarse: bool  # whether the model computes in fewer than 32 bits


@torch.inference_mode()
def take_reference(model: Any, device: torch.device, context: int) -> Reference:
    """Run each sequence alone, with eager attention: SDPA leaves out what it can't express, such as soft caps."""
    tokens = [sample_tokens(model, min(stops[-1], context), seed) for seed, stops in enumerate(STOPS)]
    usual = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        outputs = [model(input_ids=torch.tensor([ids], device=device), use_cache=False) for ids in tokens]
    finally:
        model.set_attn_implementation(usual)
    return Reference(tokens, [output.logits[0].float().cpu() for output in outputs], is_coarse(model))


def probe(reference: Reference, logits: Logits) -> str | None:
    """How the candidate differs, or None if it doesn't. It writes to pages 1 to PROBE_PAGES of its cache."""
    starts = [0] * len(STOPS)
    for step in zip(*STOPS, strict=True):
        token_ids, spans, expected = [], [], []
        for index, (tokens, stop) in enumerate(zip(reference.tokens, step, strict=True)):
            start, stop = starts[index], min(stop, len(tokens))
            if start < stop:
                token_ids += tokens[start:stop]
                spans.append(Span(start, stop, PAGES[index]))
                expected.append(reference.logits[index][start:stop])
                starts[index] = stop
        if not spans:
            break
        rows = list(range(1 if len(token_ids) > len(spans) else 0, len(token_ids)))  # not all, to check the choice
        try:
            actual = logits(token_ids, spans, rows)
        except torch.AcceleratorError:
            raise  # the device is broken from here on, whatever else is tried
        except Exception as error:
            return f"it raised {describe(error)}"
        if fault := difference(torch.cat(expected)[rows], actual, reference.coarse):
            return fault
    return None


def long_logits(model: Any, context: int, logits: Logits) -> list[Tensor]:
    """Of a long prompt's last rows, and of the decode step after it."""
    *prompt, last = sample_tokens(model, min(LONG_TOKENS, context), seed=9)
    pages, count = range(LONG_PAGES, 0, -1), len(prompt)
    first = logits(prompt, [Span(0, count, pages)], list(range(count))[::-20])
    return [each.float().cpu() for each in (first, logits([last], [Span(count, count + 1, pages)], [0]))]


def long_probe(model: Any, context: int, expected: list[Tensor], logits: Logits, coarse: bool) -> str | None:
    try:
        actual = long_logits(model, context, logits)
    except torch.AcceleratorError:
        raise  # the device is broken from here on, whatever else is tried
    except Exception as error:
        return f"it raised {describe(error)}"
    return next(filter(None, (difference(*pair, coarse) for pair in zip(expected, actual, strict=True))), None)


def difference(expected: Tensor, actual: Tensor, coarse: bool) -> str | None:
    """Compare two [rows, vocabulary] sets of logits, allowing for rounding."""
    if actual.shape != expected.shape:
        return f"its logits have the shape {list(actual.shape)} instead of {list(expected.shape)}"
    usable = ~(expected < -1e4).any(0)  # some models rule tokens out with a huge negative logit
    expected, actual = expected[:, usable], actual.float().cpu()[:, usable]
    errors = (actual - expected).std(-1) / expected.std(-1).clamp(min=1e-6)  # a shift of all logits changes nothing
    if not errors.isfinite().all():
        return "its logits are not finite"
    # Coarse rounding can send a token to another expert, and so spoil a row or two. A fault spoils most.
    error = float(errors.quantile(0.5) if coarse else errors.max())
    return f"its logits are off by {error:.1%}" if error > (COARSE if coarse else FINE) else None


def is_coarse(model: Any) -> bool:
    """Quantised layers may round their inputs too, whatever type they claim to have."""
    plain = all(type(each) is nn.Parameter and each.dtype == torch.float32 for each in model.parameters())
    return not plain or getattr(model.config, "quantization_config", None) is not None


def sample_tokens(model: Any, count: int, seed: int) -> list[int]:
    """Ordinary tokens: the special ones sit at either end of a vocabulary."""
    size = model.config.get_text_config().vocab_size
    return [index % size for index in random.Random(seed).choices(range(110, 250), k=count)]


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
