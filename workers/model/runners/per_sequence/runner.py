"""Runs each entry with its sequence's own cache, and decode steps together where the caches can be merged."""

import logging
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from workers.common.logs import NO_USER_TEXT
from workers.engine.kv_cache import PAGE_SIZE
from workers.engine.step import Entry, Result, Runner, Slot, Step, Wait, Work
from workers.model.probe import describe
from workers.model.runners.per_sequence.merging import can_merge, merge, split
from workers.model.runners.per_sequence.steps import State, Stepper
from workers.model.sampling.results import PendingStep
from workers.model.sampling.sampler import Sampler

log = logging.getLogger("baton")

MAX_PADDED = 2  # a merged cache is at most this many times its sequences' own
NO_PROMPT_LOGPROBS = "An encoder-decoder gives its prompt no logprobs. Leave out `echo` or `logprobs`."


@dataclass(frozen=True)
class Abilities:
    """The short cuts that are exact for a model. With none, every step reads the whole sequence again."""

    caches: bool = False
    chunks: bool = False  # a prompt can be read in pieces
    batches: Literal["any", "equal", "none"] = "none"  # the lengths that can decode together

    def __str__(self) -> str:
        if not self.caches:
            return "it has no usable cache, so every step reads the whole sequence"
        batches = {"any": "batched", "equal": "batched at equal lengths", "none": "not batched"}[self.batches]
        return f"prompts are read {'in chunks' if self.chunks else 'whole'}, and decoding is {batches}"


class PerSequenceRunner(Runner):
    """Runs a step as several forward passes, each on the caches that transformers made for its sequences."""

    def __init__(self, stepper: Stepper, abilities: Abilities, rope_switch: int | None = None, stages: int = 1) -> None:
        super().__init__(stages)
        self.stepper = stepper
        self.abilities = abilities
        self.rope_switch = rope_switch
        self._sampler = Sampler()
        self._forced_first = stepper.model.generation_config.forced_bos_token_id if stepper.has_encoder else None

    @torch.inference_mode()
    def launch(self, step: Step, work: list[Work]) -> Wait:
        results: dict[Slot, Result] = {}
        for group in self.groups(work):
            results.update(zip((slot for slot, _ in group), self._run_group(group), strict=True))
        return lambda: [results[slot] for slot, _ in work]

    def groups(self, work: list[Work]) -> list[list[Work]]:
        """The work of each forward pass."""
        groups: list[list[Work]] = []
        growing: dict[int, list[Work]] = {}
        for each in sorted(work, key=lambda each: -each[1].span.stop):
            if (kind := self._kind(*each)) is None:
                groups.append([each])
            elif kind in growing and _is_compact([*growing[kind], each]):
                growing[kind].append(each)
            else:
                growing[kind] = [each]
                groups.append(growing[kind])
        return groups

    @torch.inference_mode()
    def logits(self, group: list[Work]) -> Tensor | None:
        """One row for each of the group's `logit_positions`, or None if the work was put off."""
        if len(group) == 1:
            return self._alone(*group[0])
        states = [slot.state for slot, _ in group]
        merged = merge(states)
        logits = self.stepper.step(merged, [self.stepper.decoder_tokens(slot) for slot, _ in group], [-1], cached=True)
        split(merged, states)
        return logits

    def _alone(self, slot: Slot, entry: Entry) -> Tensor | None:
        tokens, stop, cached = self.stepper.decoder_tokens(slot), len(slot.tokens), self.abilities.caches
        if self.abilities.chunks:
            if entry.span.stop < stop:
                tokens, stop = tokens[: entry.span.stop], entry.span.stop
        elif not entry.logit_positions:
            return None  # the whole prompt is read with its last chunk
        elif slot.state and slot.state.seen not in (0, len(tokens) - 1):
            slot.state = None
        slot.state = slot.state or self.stepper.begin(slot.request.prompt, cached)
        return self.stepper.step(slot.state, [tokens], [at - stop for at in entry.logit_positions], cached)

    def _run_group(self, group: list[Work]) -> list[Result]:
        first, _ = group[0]
        if self.stepper.has_encoder and first.request.score_prompt:
            return [Result(error=NO_PROMPT_LOGPROBS)]
        try:
            logits = self.logits(group)
        except torch.AcceleratorError:
            raise  # the device is lost to every request
        except Exception as error:
            log.exception("The model failed on a step", extra=NO_USER_TEXT)
            fault = f"The model failed on this request: {describe(error)}"
        else:
            if logits is None:
                return [Result()]
            # As in BART; mBART names a language so. Under a grammar, the mask sees to it.
            begins = len(first.tokens) == len(first.request.prompt)
            if self._forced_first is not None and begins and first.constraint is None:
                logits.fill_(-torch.inf)[:, self._forced_first] = 0
            return PendingStep(group, logits, self._sampler).results()
        # The caches may be half updated. Each sequence starts again alone, so that only the one at fault fails.
        for slot, _ in group:
            slot.state = None
        return [Result(error=fault)] if len(group) == 1 else [self._run_group([each])[0] for each in group]

    def _kind(self, slot: Slot, entry: Entry) -> int | None:
        """Decode steps of one kind can share a forward pass. None for an entry that must run alone."""
        state = slot.state
        if self.abilities.batches == "none" or state is None or not entry.sampled or entry.scored:
            return None
        if state.seen != len(self.stepper.decoder_tokens(slot)) - 1 or not can_merge(state):
            return None
        if state.seen == self.rope_switch:
            return None  # Phi-3 now drops its cache, and reads everything again with the long frequencies
        if self.abilities.batches == "equal":
            return int(state.seen)
        return self.rope_switch is not None and state.seen > self.rope_switch


def _is_compact(group: list[Work]) -> bool:
    states = [slot.state for slot, _ in group]
    widest = max(state.seen for state in states) + max(_encoded_length(state) for state in states)
    held = sum(-(-entry.span.stop // PAGE_SIZE) * PAGE_SIZE for _, entry in group)
    return bool(widest * len(group) <= MAX_PADDED * held)


def _encoded_length(state: State) -> int:
    return 0 if state.encoded is None else state.encoded.shape[1]
