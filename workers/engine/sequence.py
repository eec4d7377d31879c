"""A request inside the engine, a step's share of it, and what that step gave."""

import time
from dataclasses import dataclass, field
from typing import Any

from workers.protocol.messages import Finish, GenerateRequest, Logprob


class Sequence:
    """Prefill and decode are one state: `computed` chases `len(tokens)`, and on reaching it a token is sampled."""

    def __init__(self, request: GenerateRequest, constraint: Any = None) -> None:
        self.request = request
        self.tenant = request.tenant
        self.constraint = constraint  # its compiled grammar, for the runner
        self.tokens = request.prompt + request.generated
        self.computed = 0  # how many tokens have their KV in the cache
        self.pages: list[int] = []
        self.expired = 0  # how many leading pages were given back, being behind the sliding window
        self.hashes: list[bytes] = []  # of its full pages, worked out when first needed
        self.packed = bytearray()  # its tokens again, for `lookup` to search
        self.state: Any = None  # for a runner that keeps a cache per sequence; dropped with the pages
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens = 0
        self.arrived = time.monotonic()
        self.admitted: float | None = None
        self.preempted = False
        self.in_flight: list[Chunk] = []  # oldest first
        self.finished = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def decoding(self) -> bool:
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    @property
    def finish_reason(self) -> Finish | None:
        if self.generated and self.tokens[-1] in self.request.stop_ids:
            return "stop"
        return "length" if self.generated >= self.request.max_tokens else None

    @property
    def unscored(self) -> range:
        """The positions whose logits are still owed, for the logprob of the prompt token after each."""
        return range(len(self.prompt_logprobs), len(self.request.prompt) - 1 if self.request.score_prompt else 0)


class Chunk:
    """Positions `start` to `stop - 1` of a sequence, to be computed in one step.

    `guesses` come after the sequence's last token, and each is sampled again. A chunk that `follows` a row of the
    step in flight starts at the token which that row is about to give.
    """

    def __init__(
        self, sequence: Sequence, count: int, guesses: list[int] | None = None, follows: int | None = None
    ) -> None:
        self.sequence = sequence
        self.guesses = guesses or []
        self.follows = follows
        self.start = sequence.computed if follows is None else len(sequence.tokens)
        self.size = count + len(self.guesses)
        self.stop = self.start + self.size
        owed = sequence.unscored
        self.scores = range(max(self.start, owed.start), min(self.stop, owed.stop))
        self.samples = self.stop >= len(sequence.tokens) and sequence.generated < sequence.request.max_tokens
        self.fills: list[bytes] = []  # hashes of the pages that it completes

    @property
    def can_be_followed(self) -> bool:
        """Whether it gives exactly one token, and the next can be sampled without the host knowing that one."""
        sequence, sampling = self.sequence, self.sequence.request.sampling
        penalised = sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
        return self.samples and not (
            self.scores or self.guesses or sequence.finished or sequence.constraint or penalised
        )

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.tokens[self.start : self.stop] + self.guesses

    @property
    def logit_positions(self) -> list[int]:
        """The positions whose logits this step needs: the scored ones, then the sampled ones."""
        return [*self.scores, *range(self.stop - 1 - len(self.guesses), self.stop if self.samples else 0)]

    def history(self, position: int) -> list[int]:
        """The tokens up to and including a sampled position. One that is not known yet reads as 0."""
        tokens = self.sequence.tokens
        return tokens if position < len(tokens) else tokens + (self.guesses or [0])[: position + 1 - len(tokens)]


@dataclass
class Result:
    """What a runner made of one chunk."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    error: str | None = None
