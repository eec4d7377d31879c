"""What the scheduler hands a runner, and what comes back.

A `Step` is plain data, so it can be sent to another process. It says only what is new: each running sequence has a
slot, in which the runner keeps what earlier steps told it. What is made for every row of every step is a `Struct`,
which costs a tenth of a named tuple.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from workers.protocol.messages import GenerateRequest, Logprob


class Span(Struct, gc=False):
    """Positions `start` to `stop - 1` of one sequence. Position p lives in `pages[p // page_size - first_page]`."""

    start: int
    stop: int
    pages: Sequence[int]  # those wholly behind a sliding window may be stale, and must not be read
    slot: int | None = None  # by default, its place in the step
    first_page: int = 0  # the slot's page table has those before it already
    source: int | None = None  # for recurrent layers: the state slot to start from, if not the sequence's own
    saves: Sequence[tuple[int, int]] = ()  # lengths up to `stop`, and the slot for the state at each
    window_pages: Sequence[int] = ()  # in place of `pages`, if windowed layers have a pool of their own
    adapter: int = 0  # its LoRA adapter's number, or 0 for the base model

    def states(self, index: int) -> tuple[int, Sequence[tuple[int, int]]]:
        """`source` and `saves`, for the span at this place in its step. State slot 0 is always blank."""
        own = (index if self.slot is None else self.slot) + 1
        source = self.source if self.source is not None else own if self.start else 0
        return source, self.saves or [(self.stop, own)]


class Entry(Struct, gc=False):
    """One sequence's share of a step."""

    span: Span
    scored: range = range(0)  # the positions whose logits give the logprob of the prompt's next token
    sampled: range = range(0)  # the positions after which a token is sampled: the last one, and each draft
    drafts: Sequence[int] = ()
    request: GenerateRequest | None = None  # only when the sequence is new to its slot
    known: int = 0  # how many of its tokens the slot has
    new_tokens: Sequence[int] = ()  # and the rest

    @property
    def logit_positions(self) -> list[int]:
        return [*self.scored, *self.sampled]


class Step(NamedTuple):
    """One forward pass over a flat batch of tokens, and the sampling after it."""

    entries: list[Entry]
    token_ids: list[int]
    logit_rows: list[int]  # where the entries' `logit_positions` are in the flat batch
    follows: Sequence[int] = ()  # before the ids: the rows of the last step whose tokens the first entries take
    released: Sequence[int] = ()  # the slots that were given up since that step


class Result(Struct, gc=False):
    """What a runner made of one entry."""

    ids: list[int] = []
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()
    error: str | None = None


@dataclass(eq=False)
class Slot:
    """What a runner keeps of one running sequence."""

    request: GenerateRequest
    tokens: list[int] = field(default_factory=list)
    constraint: Any = None  # its compiled grammar
    counted: int = 0  # how many of its tokens the penalties have counted
    state: Any = None  # for a runner that keeps a cache for each sequence

    def __post_init__(self) -> None:
        request = self.request  # whose fields are slow to read in every step
        self.penalised = request.sampling.penalised
        self.biased = bool(request.sampling.logit_bias or request.min_tokens)
        self.wants_logprobs = request.logprobs is not None or request.score_prompt


Work = tuple[Slot, Entry]
Wait = Callable[[], list[Result]]


class Runner(ABC):
    """Computes steps. With several stages, each step in flight has a thread."""

    def __init__(self, stages: int = 1) -> None:
        self.slots: dict[int, Slot] = {}
        self._threads = ThreadPoolExecutor(stages, "stage") if stages > 1 else None

    def start(self, step: Step, constraints: Mapping[int, Any] | None = None) -> Wait:
        """Begin a step. `constraints` has the compiled grammars by slot, which stay in the process that samples."""
        for released in step.released:
            self.slots.pop(released, None)
        work = []
        for entry in step.entries:
            number = entry.span.slot or 0
            if entry.request is not None:
                self.slots[number] = Slot(entry.request, constraint=(constraints or {}).get(number))
            slot = self.slots[number]
            slot.tokens[entry.known :] = entry.new_tokens
            work.append((slot, entry))
        if not work:
            return list
        if self._threads:
            return self._threads.submit(lambda: self.launch(step, work)()).result
        return self.launch(step, work)  # on this thread, whose OpenMP pool is already warm

    @abstractmethod
    def launch(self, step: Step, work: list[Work]) -> Wait:
        """Queue the step on the device, and return the way to wait for it."""


def is_out_of_memory(error: BaseException) -> bool:
    """Told by its words: torch has a class for it only on some devices, and the engine has no torch."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )
