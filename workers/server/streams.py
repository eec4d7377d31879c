"""Carries events from the engine's thread to the HTTP responses that wait for them."""

import asyncio

import orjson

from workers.common.transport import Write
from workers.engine.loop import Engine
from workers.engine.sequence import Sequence
from workers.protocol.messages import Event, merge

# An event costs the gateway far more than a token does, so tokens are gathered when steps are short or streams many.
SHORTEST_GAP = 0.010
GAP_PER_STREAM = 0.001
LONGEST_GAP = 0.100


class Outbox:
    """One stream's events that are not yet written."""

    def __init__(self) -> None:
        self.pending = Event()  # a slow reader's events merge here, so they take no more room than the answer
        self.due = asyncio.Event()
        self.begun = False


class Streams:
    """All of a worker's open /generate responses. It lives on the HTTP thread, and the engine publishes to it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._outboxes: dict[Sequence, Outbox] = {}
        self._flush_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        engine.publish = self._publish

    async def generate(self, sequence: Sequence, write: Write) -> bytes:
        """Write the sequence's events, and return its last. Cancelling this frees the sequence."""
        outbox = self._outboxes[sequence] = Outbox()
        self._engine.submit(sequence)
        try:
            while True:
                await outbox.due.wait()
                outbox.due.clear()
                event, outbox.pending = outbox.pending, Event()
                data = b"data: " + orjson.dumps(event) + b"\n\n"
                if _is_last(event):
                    return data
                await write(data)
        finally:
            del self._outboxes[sequence]
            if not sequence.finished:
                self._engine.cancel(sequence)

    def hand_over(self) -> None:
        """End every stream with `moved`. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._move)

    def _move(self) -> None:
        for outbox in self._outboxes.values():
            if not _is_last(outbox.pending):
                merge(outbox.pending, Event(moved=True))
                outbox.due.set()

    def _publish(self, events: list[tuple[Sequence, Event]]) -> None:
        self._loop.call_soon_threadsafe(self._deliver, events)

    def _deliver(self, events: list[tuple[Sequence, Event]]) -> None:
        for sequence, event in events:
            if outbox := self._outboxes.get(sequence):
                merge(outbox.pending, event)
                if not outbox.begun or _is_last(event):
                    outbox.begun = True
                    outbox.due.set()
        if self._timer is None:
            self._timer = self._loop.call_later(max(0, self._flush_at - self._loop.time()), self._flush)

    def _flush(self) -> None:
        self._timer = None
        self._flush_at = self._loop.time() + min(LONGEST_GAP, max(SHORTEST_GAP, GAP_PER_STREAM * len(self._outboxes)))
        for outbox in self._outboxes.values():
            if outbox.pending:
                outbox.due.set()


def _is_last(event: Event) -> bool:
    return "finish" in event or "error" in event or "moved" in event
