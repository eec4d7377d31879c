"""Checks a faster way of running a model against the model's own forward pass.

reference = take_reference(model, device, context)  # before anything is packed or swapped
fault = probe(reference, paged.logits)  # for any candidate, as often as needed
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from workers.engine.step import Span
from workers.model.decoder import has_experts

Logits = Callable[[list[int], list[Span], list[int]], Tensor]  # as PagedModel.logits

# Each sequence's pages, out of order on purpose, and its length after each step. So the steps are: prompts
# together; a decode beside chunks that cross a page's edge; decodes alone.
PAGES = ([3], [5, 1], [2, 4])
STOPS = ((4, 5, 6), (9, 19, 20), (7, 16, 17))
PROBE_PAGES = 5
LONG_TOKENS, LONG_PAGES = 300, 19  # enough for the Triton kernel's wide tiles, and for it to split a decode


@dataclass(frozen=True)
class Tolerance:
    """How far logits may be off. See docs/models.md for what rounding alone gives."""

    error: float  # as a share of the logits' spread
    rows: float  # the share of a step's rows that must be within it


FINE = Tolerance(error=0.002, rows=1)
COARSE = Tolerance(error=0.15, rows=0.5)
# Inputs rounded to 8 bits can send a token to another expert, which spoils its row, and in a hybrid those after it.
ROUTED = Tolerance(error=0.15, rows=0.25)


@dataclass(frozen=True)
class Reference:
    """A few short sequences, and the logits that the model's own forward pass gives them."""

    tokens: list[list[int]]
    logits: list[Tensor]  # for each sequence, [its length, vocabulary] on the CPU
    dtype: torch.dtype  # that the model gave them in
    tolerance: Tolerance
    checked: bool = False  # every candidate passed before the model slept, so this has no sequences, and all pass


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
    logits = [output.logits[0].float().cpu() for output in outputs]
    return Reference(tokens, logits, outputs[0].logits.dtype, tolerance_of(model))


def probe(reference: Reference, logits: Logits, every_row: bool = True) -> str | None:
    """How the candidate differs, or None if it doesn't. It writes to pages 1 to PROBE_PAGES of its cache."""
    if reference.checked:
        return None
    starts, faults = [0] * len(STOPS), []
    for step in zip(*STOPS, strict=True):
        token_ids, spans, expected = [], [], []
        for index, (tokens, stop) in enumerate(zip(reference.tokens, step, strict=True)):
            start, stop = starts[index], min(stop, len(tokens))
            if start < stop:
                token_ids += tokens[start:stop]
                spans.append(Span(start, stop, PAGES[index], slot=index))
                expected.append(reference.logits[index][start:stop])
                starts[index] = stop
        if not spans:
            break
        rows = list(range(1 if len(token_ids) > len(spans) else 0, len(token_ids)))  # not all, to check the choice
        if not every_row:  # as in a real step, which is all that a graph has room for
            rows = [stop - 1 for stop in accumulate(span.stop - span.start for span in spans)]
        try:
            actual = logits(token_ids, spans, rows)
        except torch.AcceleratorError:
            raise  # the device is broken from here on, whatever else is tried
        except Exception as error:
            return f"it raised {describe(error)}"
        # No step is left out for a difference, which another rank might not see.
        faults.append(difference(torch.cat(expected)[rows], actual, reference.tolerance))
    return next(filter(None, faults), None)


def long_logits(model: Any, context: int, logits: Logits) -> list[Tensor]:
    """Of a long prompt's last rows, and of the decode step after it."""
    *prompt, last = sample_tokens(model, min(LONG_TOKENS, context), seed=9)
    pages, count = range(LONG_PAGES, 0, -1), len(prompt)
    first = logits(prompt, [Span(0, count, pages)], list(range(count))[::-20])
    return [each.float().cpu() for each in (first, logits([last], [Span(count, count + 1, pages)], [0]))]


def long_probe(model: Any, context: int, expected: list[Tensor], logits: Logits, tolerance: Tolerance) -> str | None:
    try:
        actual = long_logits(model, context, logits)
    except torch.AcceleratorError:
        raise  # the device is broken from here on, whatever else is tried
    except Exception as error:
        return f"it raised {describe(error)}"
    return next(filter(None, (difference(*pair, tolerance) for pair in zip(expected, actual, strict=True))), None)


def difference(expected: Tensor, actual: Tensor, tolerance: Tolerance) -> str | None:
    """Compare two [rows, vocabulary] sets of logits, allowing for rounding."""
    if actual.shape != expected.shape:
        return f"its logits have the shape {list(actual.shape)} instead of {list(expected.shape)}"
    usable = ~(expected < -1e4).any(0)  # some models rule tokens out with a huge negative logit
    expected, actual = expected[:, usable], actual.float().cpu()[:, usable]
    errors = (actual - expected).std(-1) / expected.std(-1).clamp(min=1e-6)  # a shift of all logits changes nothing
    if not errors.isfinite().all():
        return "its logits are not finite"
    error = float(errors.quantile(tolerance.rows))
    return f"its logits are off by {error:.1%}" if error > tolerance.error else None


def tolerance_of(model: Any, rounds: bool = False) -> Tolerance:
    """Quantised layers may round their inputs too, whatever type they claim to have. With `rounds`, the cache does."""
    plain = all(type(each) is nn.Parameter for each in model.parameters())
    if rounds or not plain or getattr(model.config, "quantization_config", None) is not None:
        return ROUTED if has_experts(model) else COARSE
    return FINE if all(each.dtype == torch.float32 for each in model.parameters()) else COARSE


def sample_tokens(model: Any, count: int, seed: int) -> list[int]:
    """Ordinary tokens: the special ones sit at either end of a vocabulary."""
    size = model.config.get_text_config().vocab_size
    return [index % size for index in random.Random(seed).choices(range(110, 250), k=count)]


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
