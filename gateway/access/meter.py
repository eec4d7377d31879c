"""Adds up what requests use. A token only adds to its `Caller`; the meter reads the callers now and then."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import date

from gateway.access.budgets import today
from gateway.access.keys import Caller
from gateway.database.rows import Counts, Usage, UsageId


@dataclass(eq=False)
class _Running:
    caller: Caller
    estimate: int  # of its tokens
    counted: Counts = field(default_factory=Counts)

    @property
    def held(self) -> int:
        return max(0, self.estimate - self.counted.tokens)


class Meter:
    """This gateway's usage that the database doesn't have yet, and what each key has spent."""

    def __init__(self) -> None:
        self.unwritten: dict[UsageId, Counts] = {}
        self.spent: defaultdict[str, Counter[date]] = defaultdict(Counter)  # each key's tokens, by day
        self.held = Counter[str]()  # the tokens that each key's running requests are reckoned to add to that
        self._running: defaultdict[str, set[_Running]] = defaultdict(set)

    @property
    def busy_keys(self) -> list[str]:
        return [key for key, running in self._running.items() if running]

    def follow(self, caller: Caller, estimate: int) -> None:
        """Count a request's work until it ends, however it ends."""
        self._running[caller.key.name].add(running := _Running(caller, estimate))
        self.held[caller.key.name] += estimate
        caller.held.callback(self._end, running)

    def read(self) -> None:
        """Count what the running requests have used so far."""
        for running in itertools.chain.from_iterable(self._running.values()):
            self._count(running)

    def take(self) -> Usage:
        """What has been counted since the last call, for the database."""
        taken, self.unwritten = self.unwritten, {}
        return taken

    def unwritten_tokens(self, key: str) -> Counter[date]:
        days = Counter[date]()
        for row, counts in self.unwritten.items():
            if row.key == key:
                days[row.day] += counts.tokens
        return days

    def _end(self, running: _Running) -> None:
        self._running[running.caller.key.name].remove(running)
        self._count(running)
        self.held[running.caller.key.name] -= running.held

    def _count(self, running: _Running) -> None:
        caller = running.caller
        # A request counts once its prompt goes to a model, so neither a refusal nor /tokenize does.
        requests = int(caller.prompt_tokens > 0)
        now = Counts(requests, caller.prompt_tokens, caller.cached_tokens, caller.completion_tokens)
        if now != running.counted:
            new, held, running.counted = now.minus(running.counted), running.held, now
            self.held[caller.key.name] -= held - running.held
            row = UsageId(today(), caller.key.name, (caller.model or "").replace("\0", ""))  # PostgreSQL takes no NUL
            self.unwritten[row] = self.unwritten.get(row, Counts()).plus(new)
            self.spent[row.key][row.day] += new.tokens
