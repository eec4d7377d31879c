"""A request inside the engine, and the chunks that the scheduler cuts from it."""

import time
from collections import abc
from typing import Any

from workers.engine.adapters import Adapter
from workers.engine.step import Entry, Span
from workers.protocol.messages import Finish, GenerateRequest, Logprob

NO_POSITIONS = range(0)


class Sequence:
    """One answer being computed.

    Prefill and decode are one state: `computed` chases `len(tokens)`, and on reaching it a token is sampled.
    """

    def __init__(self, request: GenerateRequest, constraint: Any = None, adapter: Adapter | None = None) -> None:
        self.request = request
        self.adapter = adapter  # the one that the request names
        # A request's fields are slow to read in every step.
        self.tenant, self.weight, self.stop_ids = request.tenant, request.weight, request.stop_ids
        self.score_prompt, self.wants_logprobs = request.score_prompt, request.logprobs is not None
        self.constraint = constraint  # its compiled grammar, for the runner
        self.tokens = request.prompt + request.generated
        self.prompt_length = len(request.prompt)
        self.first_length = len(self.tokens)
        self.longest = self.prompt_length + request.max_tokens  # the length at which it ends
        self.computed = 0  # how many tokens have their KV in the cache
        self.pages: list[int] = []
        self.slot = 0  # while it runs: where the runner keeps what it knows of it
        self.pages_sent = self.tokens_sent = 0  # how many of each that slot has been given
        self.expired = 0  # how many leading pages were given back, being behind the sliding window
        self.hashes: list[bytes] = []  # of its full pages, worked out when first needed
        self.packed = bytearray()  # its tokens again, for `ngram` to search
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens = 0
        self.arrived = time.monotonic()
        self.admitted: float | None = None
        self.preempted = False
        self.in_flight: list[Chunk] = []  # oldest first
        self.finished = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def decoding(self) -> bool:
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    @property
    def finish_reason(self) -> Finish | None:
        length = len(self.tokens)
        if length > self.prompt_length and self.tokens[-1] in self.stop_ids:
            return "stop"
        return "length" if length >= self.longest else None

    @property
    def unscored(self) -> range:
        """The positions whose logits are still owed, for the logprob of the prompt token after each."""
        return range(len(self.prompt_logprobs), self.prompt_length - 1 if self.score_prompt else 0)

    def next_chunk(self, most: int) -> int:
        """How many tokens to read next. An image that must stay whole is left for later, or else passes `most`."""
        stop = min(self.computed + most, len(self.tokens))
        for image in self.request.images:
            if image.whole and image.start < stop < image.stop and most:
                stop = image.start if image.start > self.computed else image.stop
        return stop - self.computed


class Chunk:
    """Positions `start` to `stop - 1` of a sequence, to be computed in one step.

    `drafts` come after the sequence's last token, and each is sampled again. A chunk that `follows` a row of the
    step in flight starts at the token which that row is about to give.
    """

    __slots__ = ("drafts", "fills", "follows", "samples", "scores", "sequence", "size", "start", "stop")

    def __init__(
        self, sequence: Sequence, count: int, drafts: abc.Sequence[int] = (), follows: int | None = None
    ) -> None:
        length = len(sequence.tokens)
        self.sequence = sequence
        self.drafts = drafts
        self.follows = follows
        self.start = sequence.computed if follows is None else length
        self.size = count + len(drafts)
        self.stop = self.start + self.size
        self.scores = NO_POSITIONS
        if sequence.score_prompt:
            owed = sequence.unscored
            self.scores = range(max(self.start, owed.start), min(self.stop, owed.stop))
        self.samples = length <= self.stop and length < sequence.longest
        self.fills: list[bytes] | None = None  # hashes of the pages that it completes

    @property
    def token_ids(self) -> list[int]:
        return [*self.sequence.tokens[self.start : self.stop], *self.drafts]

    def send(self, page_size: int) -> Entry:
        """The chunk's entry in a step. From here on, the slot counts as having all the tokens and pages."""
        sequence, start, stop = self.sequence, self.start, self.stop
        first_page, known = start // page_size, sequence.tokens_sent
        if sequence.pages_sent < first_page:
            first_page = sequence.pages_sent
        sequence.pages_sent, sequence.tokens_sent = len(sequence.pages), len(sequence.tokens)
        span = Span(start, stop, sequence.pages[first_page:], sequence.slot, first_page)
        if sequence.adapter:
            span.adapter = sequence.adapter.number
        sampled = range(stop - 1 - len(self.drafts), stop) if self.samples else NO_POSITIONS
        request = None if known else sequence.request
        return Entry(span, self.scores, sampled, self.drafts, request, known, sequence.tokens[known:])
