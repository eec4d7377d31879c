"""The models that requests are tied to.

A request is tokenised for one model and can run on no other. It needs that model before its first answer begins and
between its answers too, when no worker counts it as load.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False, slots=True)
class Hold:
    fingerprint: str
    name: str
    context: int  # that the request was checked against
    began: float = field(default_factory=time.monotonic)


class Holds:
    def __init__(self) -> None:
        self._holds: set[Hold] = set()

    @contextmanager
    def hold(self, fingerprint: str, name: str, context: int) -> Iterator[None]:
        self._holds.add(hold := Hold(fingerprint, name, context))
        try:
            yield
        finally:
            self._holds.remove(hold)

    def of(self, fingerprint: str, name: str | None) -> list[Hold]:
        return [hold for hold in self._holds if hold.fingerprint == fingerprint and name in (None, hold.name)]

    def context(self, fingerprint: str, name: str | None) -> int:
        """The longest that any request may need."""
        return max((hold.context for hold in self.of(fingerprint, name)), default=0)
