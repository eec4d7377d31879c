"""What goes into the database and comes out of it, as plain data."""

from collections.abc import Mapping
from datetime import date
from typing import NamedTuple


class Counts(NamedTuple):
    """What some requests came to."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompts'
    completion_tokens: int = 0

    @property
    def tokens(self) -> int:
        """Those that count against a budget."""
        return self.prompt_tokens + self.completion_tokens

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(int.__add__, self, other))

    def minus(self, other: "Counts") -> "Counts":
        return Counts(*map(int.__sub__, self, other))


class UsageId(NamedTuple):
    """Which row of usage. Days are UTC's."""

    day: date
    key: str
    model: str


Usage = Mapping[UsageId, Counts]


class Selection(NamedTuple):
    """Some rows of usage. Both days are included, and None stands for every key or model."""

    since: date
    until: date
    key: str | None = None
    model: str | None = None

    def includes(self, row: UsageId) -> bool:
        return self.since <= row.day <= self.until and self.key in (None, row.key) and self.model in (None, row.model)


class Levels(NamedTuple):
    """How much of a key's two buckets was used, at a time since the epoch."""

    requests: float
    tokens: float
    at: float


class ResponseRow(NamedTuple):
    """A stored response. `earlier` and `output` are JSON items, one a line."""

    id: str
    key: str
    created_at: float
    size: int
    response: bytes
    earlier: bytes
    output: bytes
