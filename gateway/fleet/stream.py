"""A connection that reads a worker's event streams, one after another.

This is the gateway's hot path, and the one place where it does without httpx. httpx spends more CPU on an event than
all the rest of the gateway, and a task that is cancelled while it closes a response leaves the socket open, so the
worker generates on. Here closing is synchronous, and all the events of one read are handled as one.
"""

import asyncio
import time
from collections.abc import Callable
from typing import cast

import httptools
import orjson

from workers.protocol.messages import Event, merge

Take = Callable[[Event], bool]  # returns True when it wants no more

IDLE_SECONDS = 30  # well within the worker's keep-alive time


class Refused(Exception):
    def __init__(self, status: int, content: bytes) -> None:
        self.status = status
        self.content = content


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport
    _take: Take
    _outcome: asyncio.Future[None] | None = None

    def __init__(self, idle: list["Connection"]) -> None:
        self._idle = idle  # where it waits between streams
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._has_event = False
        self._complete = False
        self._ending = False  # the worker has sent its last event, so the connection is worth keeping
        self._idle_since = 0.0

    @property
    def usable(self) -> bool:
        return not self._transport.is_closing() and time.monotonic() - self._idle_since < IDLE_SECONDS

    async def stream(self, request: bytes, take: Take) -> None:
        """Raises Refused, OSError, or whatever `take` raises."""
        self._take, self._body, self._complete, self._ending = take, bytearray(), False, False
        outcome = self._outcome = asyncio.get_running_loop().create_future()
        self._transport.write(request)
        try:
            await outcome
        finally:
            if self._outcome is outcome and not self._ending:
                self.close()  # which is what cancels the sequence

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._settle(ConnectionError("its stream ended early"))

    def on_body(self, body: bytes) -> None:
        self._body += body
        self._has_event |= b"\n" in body

    def on_message_complete(self) -> None:
        self._complete = True

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
            if (status := self._parser.get_status_code()) == 200:
                self._read_events()
            elif self._complete:
                raise Refused(status, bytes(self._body))
        except (httptools.HttpParserError, orjson.JSONDecodeError):
            self._settle(ConnectionError("it does not answer like a Baton worker"))
        except Exception as error:
            self._settle(error)
        if self._complete:
            self._settle(ConnectionError("its stream ended early"))
            if self._ending:
                self._idle_since = time.monotonic()
                self._idle.append(self)

    def _read_events(self) -> None:
        if not self._has_event:  # or an event of megabytes would be searched again at every read
            return
        self._has_event = False
        *blocks, self._body = self._body.split(b"\n\n")
        if not blocks or self._outcome is None or self._outcome.done():
            return
        event, *later = orjson.loads(b"[%s]" % b",".join(block.removeprefix(b"data: ") for block in blocks))
        for each in later:
            merge(event, each)
        self._ending = "finish" in event
        if self._take(event):
            self._settle(None)

    def _settle(self, error: Exception | None) -> None:
        if self._outcome is not None and not self._outcome.done():
            if error is None:
                self._outcome.set_result(None)
            else:
                self._outcome.set_exception(error)
