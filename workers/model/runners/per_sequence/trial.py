"""Finds out at start-up which short cuts are exact for a model, and how much memory its sequences take."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from workers.common.errors import StartupError
from workers.common.logs import NO_USER_TEXT
from workers.engine.step import Entry, Slot, Span, Work
from workers.model import traits
from workers.model.probe import FINE, describe, difference, sample_tokens, tolerance_of
from workers.model.runners.per_sequence.merging import RECURRENT, can_merge
from workers.model.runners.per_sequence.runner import MAX_PADDED, Abilities, PerSequenceRunner
from workers.model.runners.per_sequence.steps import Stepper
from workers.model.sampling.results import NOT_FINITE
from workers.protocol.messages import GenerateRequest

log = logging.getLogger("baton")

# Lengths of a prompt and of the answer so far. Two decoders are equally long, with or without an encoder.
CASES = ((9, 2), (11, 0), (6, 2), (13, 4))
FIRST_CHUNK = 5
DECODE_STEPS = 2
TOKEN_ID_BYTES = 8  # what a token costs a model that keeps nothing else for it


class Trial:
    """A few short sequences, run in each way that might be exact and compared with the model's own logits."""

    def __init__(self, stepper: Stepper, context: int) -> None:
        """Takes the reference: the model's own logits for each whole sequence, alone and with no cache."""
        self.stepper = stepper
        self.rope_switch = traits.rope_switch(stepper.model.config, context)
        self._tolerance = tolerance_of(stepper.model)
        self._tokens = [sample_tokens(stepper.model, sum(case) + DECODE_STEPS, seed) for seed, case in enumerate(CASES)]
        plain = PerSequenceRunner(stepper, Abilities())
        try:
            self._expected = self._last_logits(plain, self._sequences(DECODE_STEPS)).float().cpu()
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise StartupError(
                f"transformers' own {type(stepper.model).__name__} fails on a prompt of plain text "
                f"({describe(error)}). Check its config, and that it is a model that writes text by itself."
            ) from error
        if self._expected.isnan().any():
            raise StartupError(NOT_FINITE)

    def abilities(self, chunks: bool) -> Abilities:
        """The most that is exact. `chunks` is False if they are already known not to be."""
        if self._leaks():
            return Abilities()
        # A piece of a prompt can't know which side of LongRoPE's switch the whole will end on.
        chunks = chunks and not self.stepper.has_encoder and self.rope_switch is None and self._carries_state()
        best = Abilities(True, chunks, "equal" if self._counts_positions() else "any")
        if not self.fault(best):
            return best
        found = Abilities(caches=True)
        if self.fault(found):
            return Abilities()
        if chunks and not self.fault(replace(found, chunks=True)):
            found = replace(found, chunks=True)
        options = [replace(found, batches=best.batches), replace(found, batches="equal")]
        return next((each for each in options if each != best and not self.fault(each)), found)

    def fault(self, abilities: Abilities) -> str | None:
        """Interleave the sequences through two chunks and two decode steps, and compare the last logits."""
        runner = PerSequenceRunner(self.stepper, abilities, self.rope_switch)
        sequences = self._sequences(0)
        try:
            for sequence in sequences:
                runner.logits([_up_to(sequence, FIRST_CHUNK)])
            for _ in range(DECODE_STEPS):
                self._last_logits(runner, sequences)
                for sequence, tokens in zip(sequences, self._tokens, strict=True):
                    sequence.tokens.append(tokens[len(sequence.tokens)])
            fault = difference(self._expected, self._last_logits(runner, sequences), self._tolerance)
        except Exception as error:
            fault = f"it raised {describe(error)}"
        states = [sequence.state for sequence in sequences]
        if not fault and abilities.caches and any(state.cache is None for state in states):
            fault = "it returns no cache"
        if not fault and abilities.batches != "none" and not all(map(can_merge, states)):
            fault = "its cache can't be merged"
        log.debug("Tried %r: %s", abilities, fault or "exact")
        return fault

    def sizes(self, abilities: Abilities) -> tuple[dict[torch.device, int], dict[torch.device, int]]:
        """The bytes on each device that a sequence takes for each token, and whatever its length."""
        runner = PerSequenceRunner(self.stepper, abilities)
        base, more = 2, 8

        def measure(prompt: int, answer: int) -> Counter[torch.device]:
            sequence = _sequence(self._tokens[-1][: prompt + answer], prompt)
            self._last_logits(runner, [sequence])
            sizes: Counter[torch.device] = Counter()
            for tensor in _tensors(replace(sequence.state, ids=None), set()):
                sizes[tensor.device] += tensor.nbytes if tensor.dim() else 0
            return sizes

        small = measure(base, 0)
        large = measure(base + more, 0)
        if self.stepper.has_encoder:  # a token of the answer may cost more than one of the prompt
            large |= measure(base, more)
        devices = {self.stepper.device, *+large}
        growth = {device: -(-(large[device] - small[device]) // more) for device in devices}
        padding = 1 if abilities.batches == "none" else MAX_PADDED
        return (
            {device: max(TOKEN_ID_BYTES, padding * size) for device, size in growth.items()},
            {device: max(0, small[device] - base * size) for device, size in growth.items()},
        )

    # The next three faults can be smaller than 16-bit rounding, so comparing with the reference isn't enough.

    def _leaks(self) -> bool:
        """Whether one sequence changes another, as when a model keeps its state in its modules."""
        runner = PerSequenceRunner(self.stepper, Abilities(caches=True))

        def decode(interrupted: bool) -> Tensor:
            sequence, other, *_ = self._sequences(0)
            for each in [sequence, other] if interrupted else [sequence]:
                self._last_logits(runner, [each])
            sequence.tokens.append(sequence.tokens[0])
            return self._last_logits(runner, [sequence]).float().cpu()

        try:
            # The shapes are the same each time, and so is the rounding, unless the device doesn't repeat itself.
            alone = decode(False)
            return bool(difference(alone, decode(True), FINE)) and not difference(alone, decode(False), FINE)
        except Exception:
            log.debug("Could not decode with a cache", exc_info=True, extra=NO_USER_TEXT)
            return True

    def _counts_positions(self) -> bool:
        """Whether the model takes positions from its cache's length, which padding would change."""
        model = self.stepper.model
        has_table = any(re.search("position|pos_|rotary", name) for name, _ in model.named_modules())
        return traits.ignores_position_ids(model.config) or (has_table and not self.stepper.takes_positions)

    def _carries_state(self) -> bool:
        """Some recurrent layers start afresh when given several tokens. Spoil their state, and see if it matters."""
        runner = PerSequenceRunner(self.stepper, Abilities(caches=True, chunks=True))

        @torch.inference_mode()
        def second_chunk(spoiled: str) -> Tensor | None:
            sequence = self._sequences(0)[-1]
            runner.logits([_up_to(sequence, len(sequence.tokens) - 2)])
            layers = getattr(sequence.state.cache, "layers", ())
            held = list(_tensors([getattr(layer, spoiled, None) for layer in layers], set()))
            for tensor in held:
                tensor.fill_(1000)
            return self._last_logits(runner, [sequence]).float().cpu() if held or not spoiled else None

        try:
            spoilt = [logits for name in RECURRENT if (logits := second_chunk(name)) is not None]
            sound = second_chunk("") if spoilt else None
        except Exception:
            log.debug("Could not read a prompt in chunks", exc_info=True, extra=NO_USER_TEXT)
            return False
        return sound is None or all(difference(sound, logits, FINE) for logits in spoilt)

    def _sequences(self, steps: int) -> list[Slot]:
        cases = zip(self._tokens, CASES, strict=True)
        return [_sequence(tokens[: prompt + answer + steps], prompt) for tokens, (prompt, answer) in cases]

    def _last_logits(self, runner: PerSequenceRunner, sequences: list[Slot]) -> Tensor:
        """Compute the rest of each sequence. Returns [sequences, vocabulary]."""
        rows: dict[Slot, Tensor] = {}
        for group in runner.groups([_up_to(sequence, len(sequence.tokens)) for sequence in sequences]):
            if (logits := runner.logits(group)) is not None:
                rows.update(zip((slot for slot, _ in group), logits, strict=True))
        return torch.stack([rows[sequence] for sequence in sequences])


def _sequence(tokens: list[int], prompt: int) -> Slot:
    return Slot(GenerateRequest(prompt=tokens[:prompt], max_tokens=len(tokens) + DECODE_STEPS), tokens)


def _up_to(sequence: Slot, stop: int) -> Work:
    """The runner goes on from wherever the sequence's state has got to, so a span needs no start."""
    return sequence, Entry(Span(0, stop, ()), sampled=range(stop - 1, stop if stop == len(sequence.tokens) else 0))


def _tensors(holder: Any, seen: set[int]) -> Iterator[Tensor]:
    """Every tensor in a cache, whatever its class."""
    if id(holder) in seen or isinstance(holder, type | nn.Module):
        return
    seen.add(id(holder))
    if isinstance(holder, Tensor):
        yield holder
        return
    parts = holder if isinstance(holder, list | tuple | dict) else getattr(holder, "__dict__", ())
    for part in parts.values() if isinstance(parts, dict) else parts:
        yield from _tensors(part, seen)
