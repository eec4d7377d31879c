"""Runs each chunk with its sequence's own cache, and decode steps together where the caches can be merged."""

import logging
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from workers.engine.cache import PAGE_SIZE
from workers.engine.sequence import Chunk, Result
from workers.model.per_sequence.merging import can_merge, merge, split
from workers.model.per_sequence.steps import State, Stepper
from workers.model.probe import describe
from workers.model.results import Outcome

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


class PerSequenceRunner:
    def __init__(self, stepper: Stepper, abilities: Abilities, rope_switch: int | None = None) -> None:
        self.stepper = stepper
        self.abilities = abilities
        self.rope_switch = rope_switch
        self._forced_first = stepper.model.generation_config.forced_bos_token_id if stepper.has_encoder else None

    @torch.inference_mode()
    def run(self, batch: list[Chunk]) -> list[Result]:
        results: dict[Chunk, Result] = {}
        for group in self.groups(batch):
            results.update(zip(group, self._run_group(group), strict=True))
        return [results[chunk] for chunk in batch]

    def groups(self, batch: list[Chunk]) -> list[list[Chunk]]:
        """The chunks of each forward pass."""
        groups: list[list[Chunk]] = []
        growing: dict[int, list[Chunk]] = {}
        for chunk in sorted(batch, key=lambda chunk: -chunk.stop):
            if (kind := self._kind(chunk)) is None:
                groups.append([chunk])
            elif kind in growing and _is_compact([*growing[kind], chunk]):
                growing[kind].append(chunk)
            else:
                growing[kind] = [chunk]
                groups.append(growing[kind])
        return groups

    @torch.inference_mode()
    def logits(self, group: list[Chunk]) -> Tensor | None:
        """One row for each of the group's `logit_positions`, or None if the work was put off."""
        if len(group) == 1:
            return self._alone(group[0])
        states = [chunk.sequence.state for chunk in group]
        merged = merge(states)
        tokens = [self.stepper.decoder_tokens(chunk.sequence) for chunk in group]
        logits = self.stepper.step(merged, tokens, [-1], cached=True)
        split(merged, states)
        return logits

    def _alone(self, chunk: Chunk) -> Tensor | None:
        sequence, cached = chunk.sequence, self.abilities.caches
        tokens, stop = self.stepper.decoder_tokens(sequence), len(sequence.tokens)
        if self.abilities.chunks:
            tokens, stop = tokens[: chunk.stop], chunk.stop
        elif not chunk.logit_positions:
            return None  # the whole prompt is read with its last chunk
        elif sequence.state and sequence.state.seen not in (0, len(tokens) - 1):
            sequence.state = None
        sequence.state = sequence.state or self.stepper.begin(sequence.request.prompt, cached)
        return self.stepper.step(sequence.state, [tokens], [at - stop for at in chunk.logit_positions], cached)

    def _run_group(self, group: list[Chunk]) -> list[Result]:
        first = group[0].sequence
        if self.stepper.has_encoder and first.request.score_prompt:
            return [Result(error=NO_PROMPT_LOGPROBS)]
        try:
            logits = self.logits(group)
        except torch.AcceleratorError:
            raise  # the device is lost to every request
        except Exception as error:
            log.exception("The model failed on a step")
            fault = f"The model failed on this request: {describe(error)}"
        else:
            if logits is None:
                return [Result()]
            # As in BART; mBART names a language so. Under a grammar, the mask sees to it.
            if self._forced_first is not None and not first.generated and first.constraint is None:
                logits.fill_(-torch.inf)[:, self._forced_first] = 0
            return Outcome(group, logits).results()
        # The caches may be half updated. Each sequence starts again alone, so that only the one at fault fails.
        for chunk in group:
            chunk.sequence.state = None
        return [Result(error=fault)] if len(group) == 1 else [self._run_group([chunk])[0] for chunk in group]

    def _kind(self, chunk: Chunk) -> int | None:
        """Decode steps of one kind can share a forward pass. None for a chunk that must run alone."""
        sequence, state = chunk.sequence, chunk.sequence.state
        if self.abilities.batches == "none" or state is None or not chunk.samples or chunk.scores:
            return None
        if state.seen != len(self.stepper.decoder_tokens(sequence)) - 1 or not can_merge(state):
            return None
        if state.seen == self.rope_switch:
            return None  # Phi-3 now drops its cache, and reads everything again with the long frequencies
        if self.abilities.batches == "equal":
            return int(state.seen)
        return self.rope_switch is not None and state.seen > self.rope_switch


def _is_compact(group: list[Chunk]) -> bool:
    states = [chunk.sequence.state for chunk in group]
    widest = max(state.seen for state in states) + max(_encoded_length(state) for state in states)
    return bool(widest * len(group) <= MAX_PADDED * sum(-(-chunk.stop // PAGE_SIZE) * PAGE_SIZE for chunk in group))


def _encoded_length(state: State) -> int:
    return 0 if state.encoded is None else state.encoded.shape[1]
