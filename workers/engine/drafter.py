"""The bookkeeping of a model that guesses: a draft model, or a checkpoint's multi-token head.

It has a cache of its own, in which a shadow follows each sequence that it guesses for. A shadow reads only when
guesses are wanted, so a full batch pays nothing. Only real tokens count as computed: each round's first pass reads the
guesses that stood once more, which costs little, and so nothing is ever taken back, not even a recurrent state.
"""

from collections.abc import Callable
from typing import NamedTuple

from workers.engine.kv_cache import KVCache
from workers.engine.sequence import Chunk, Sequence
from workers.engine.step import Span

MOST_GUESSES = 7  # for one sequence in one step


class Shadow(Sequence):
    """A sequence as the draft model has read it."""

    def __init__(self, real: Sequence, slot: int, skipped: int) -> None:
        """It leaves out the first `skipped` tokens, which still go into its pages' hashes."""
        request = real.request
        changes = {"prompt": request.prompt[skipped:], "generated": [], "score_prompt": False}
        super().__init__(request.model_copy(update=changes | {"cache_salt": f"{real.tokens[0]} {request.cache_salt}"}))
        self.real = real
        self.slot = slot
        self.skipped = skipped
        self.guesses: list[int] = []  # of this round
        self.state = 0  # the slot that has a hybrid's state after those
        self.counted = 0  # how many of the real tokens the draft's penalties have counted

    @property
    def lag(self) -> int:
        return len(self.tokens) - self.computed


class Row(NamedTuple):
    """One shadow's share of a pass."""

    shadow: Shadow
    span: Span
    token_ids: list[int]


class Guess(NamedTuple):
    token: int
    confidence: float  # the probability that the draft gives it


GuessModel = Callable[[list[Row]], list[Guess]]  # one forward pass, and what would follow each row


class Drafter:
    """A round of guessing is one `read`, and then any number of `extend`."""

    def __init__(
        self, model: GuessModel, cache: KVCache, seats: int, context: int, step_tokens: int, skipped: int = 0
    ) -> None:
        """A hybrid's cache needs twice the `seats`, since each has a second state for its guesses to overwrite."""
        self.model = model
        self.cache = cache
        self.seats = seats
        self._context = context
        self._step_tokens = step_tokens
        self._skipped = skipped
        self._shadows: dict[Sequence, Shadow] = {}

    def room(self, sequence: Sequence) -> int:
        """The most guesses that can follow it."""
        length = len(sequence.tokens)
        return min(MOST_GUESSES, sequence.longest - length - 1, self._context - length)

    def follow(self, sequence: Sequence) -> Shadow | None:
        """Its shadow, with pages for a round. None if there is no seat or no room."""
        shadow = self._shadows.get(sequence)
        if self.room(sequence) < 1 or not (shadow := shadow or self._open(sequence)):
            return None
        shadow.tokens += sequence.tokens[len(shadow.tokens) + self._skipped :]
        self.cache.adopt(shadow)
        if not self.cache.grow(shadow, len(shadow.tokens) + self.room(sequence)):
            self.forget(sequence)
            return None
        return shadow

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.cache.release(shadow)

    def forget_all(self) -> None:
        for sequence in list(self._shadows):
            self.forget(sequence)

    def read(self, shadows: list[Shadow]) -> tuple[dict[Shadow, Guess], int]:
        """Read up to a step's tokens. Returns a guess for each shadow that has caught up, and the tokens read."""
        readers, chunks, total = [], [], 0
        for shadow in sorted(shadows, key=lambda each: each.lag):
            if count := min(shadow.lag, self._step_tokens - total):
                readers.append(shadow)
                chunks.append(Chunk(shadow, count))
                shadow.guesses, total = [], total + count
        entries = [chunk.send(self.cache.page_size) for chunk in chunks]
        self.cache.plan(chunks, entries, ())
        rows = list(map(Row, readers, (entry.span for entry in entries), (chunk.token_ids for chunk in chunks)))
        guesses = _noted(rows, self.model(rows)) if rows else {}
        for shadow, span, _ in rows:
            self.cache.advance(shadow, span.stop)
            shadow.state = dict(span.saves).get(span.stop, 0)
        return {shadow: guess for shadow, guess in guesses.items() if not shadow.lag}, total

    def extend(self, shadows: list[Shadow]) -> dict[Shadow, Guess]:
        """One more guess for each. All must have had one from the last pass."""
        rows = []
        for shadow in shadows:
            stop, scratch = shadow.computed + len(shadow.guesses), self.seats + shadow.slot + 1
            page = (stop - 1) // self.cache.page_size
            span = Span(stop - 1, stop, shadow.pages[page:], shadow.slot, page, shadow.state, [(stop, scratch)])
            shadow.state = scratch
            rows.append(Row(shadow, span, shadow.guesses[-1:]))
        return _noted(rows, self.model(rows))

    def _open(self, sequence: Sequence) -> Shadow | None:
        for each in [each for each in self._shadows if not each.pages]:  # preempted
            self.forget(each)
        free = set(range(self.seats)) - {shadow.slot for shadow in self._shadows.values()}
        if not free or self.cache.pages_for(len(sequence.tokens)) > self.cache.pool.size:
            return None
        shadow = self._shadows[sequence] = Shadow(sequence, min(free), self._skipped)
        return shadow


def _noted(rows: list[Row], guesses: list[Guess]) -> dict[Shadow, Guess]:
    for row, guess in zip(rows, guesses, strict=True):
        row.shadow.guesses.append(guess.token)
    return {row.shadow: guess for row, guess in zip(rows, guesses, strict=True)}
