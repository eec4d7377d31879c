"""Cuts a stream of text at the first stop string, without ever letting a part of one through."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""  # the longest ending so far that could still grow into a stop string
        self.stopped: str | None = None  # the stop string, once one is found

    def push(self, text: str) -> str:
        """Returns the text that is now safe to send."""
        if not self._stops:
            return text
        text = self._held + text
        # The one that ends first wins, so that the result doesn't depend on where tokens happen to end.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, at, self.stopped = min(found)
            self._held = ""
            return text[:at]
        safe = unfinished(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """At the answer's end, what was held back turns out to be no stop string."""
        held, self._held = self._held, ""
        return held


def unfinished(text: str, stops: Sequence[str]) -> int:
    """Where the first stop that is unfinished at the end of `text` begins, or the length of `text`.

    All stops are tried together, so that each place that is ruled out is sent, and never looked at again."""
    for at in range(len(text)):
        for stop in stops:
            if stop[0] == text[at] and stop.startswith(text[at:]):
                return at
    return len(text)
