"""The HTTP client to one worker, for its event streams and its plain calls alike.

It is built on httptools because this is the gateway's hot path. httpx spends more CPU on an event than all the rest of
the gateway, and a task that is cancelled while it closes a response leaves the socket open, so the worker generates
on. Here closing is synchronous, and all the events that have arrived are handled as one.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import AsyncGenerator
from functools import cache
from typing import Any, cast
from urllib.parse import urlsplit

import httptools
import orjson
from pydantic import BaseModel

from gateway.errors import ApiError
from gateway.fleet.silence import silence_limit
from workers.protocol.messages import ABANDON_SECONDS, Event, GenerateRequest, merge

CONNECT_SECONDS = 5  # reading has no timeout: a queued request is silent for long, and health checks find the dead
IDLE_SECONDS = 30  # well within the worker's keep-alive time
STRANGER = "it does not answer like a Baton worker"


class WorkerLost(Exception):
    """A worker can't finish a job, and another may."""


class Unreachable(WorkerLost):
    """A loss in which the worker never began the job, so the job is not to blame."""


class Drained(WorkerLost):
    """A loss in which the worker is stopping, and has handed the answer back."""


class WorkerClient:
    """A pool of connections to one worker. Its calls raise WorkerLost, or ApiError if only this job has failed."""

    def __init__(self, url: str, secret: str | None) -> None:
        self.url = url
        parts = urlsplit(url)
        self._secure = parts.scheme == "https"
        self._host, self._port = parts.hostname or "", parts.port or (443 if self._secure else 80)
        host = f"[{self._host}]".encode() if ":" in self._host else self._host.encode("idna")
        self._headers = b"host: %s%s\r\n" % (host, b":%d" % parts.port if parts.port else b"")
        if secret:
            self._headers += b"authorization: Bearer %s\r\n" % secret.encode()
        self._idle: dict[WorkerConnection, float] = {}  # since when, the newest last

    async def call(self, path: str, body: BaseModel | None = None, accept: tuple[int, ...] = (200,)) -> Any:
        """POST `body`, or with none GET, and return the reply's JSON."""
        connection = await self._send(path, body.model_dump_json() if body else None)
        try:
            await connection.wait_for_reply()
            if connection.status not in accept:
                raise _refusal(connection)
            return _parse(connection.body)
        finally:
            self._release(connection)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Event, None]:
        """An answer's events, which never just run out: close this after the last. Closing early cancels the answer."""
        connection = await self._send("/generate", request.model_dump_json(exclude_defaults=True))
        try:
            while True:
                yield await connection.next_event()
        finally:
            self._release(connection)

    def close(self) -> None:
        """Close the idle connections."""
        while self._idle:
            self._idle.popitem()[0].close()

    async def _send(self, path: str, body: str | None) -> "WorkerConnection":
        connection = self._reuse() or await self._connect()
        head = b"%s HTTP/1.1\r\n%s" % (path.encode(), self._headers)
        if body is None:
            connection.send(b"GET %s\r\n" % head)
        else:
            content = body.encode()
            connection.send(b"POST %scontent-length: %d\r\n\r\n%s" % (head, len(content), content))
        return connection

    def _reuse(self) -> "WorkerConnection | None":
        while self._idle:
            connection, since = self._idle.popitem()
            if connection.reusable and time.monotonic() - since < IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def _connect(self) -> "WorkerConnection":
        loop, tls = asyncio.get_running_loop(), _certificates() if self._secure else None
        try:
            async with silence_limit(CONNECT_SECONDS):
                _, connection = await loop.create_connection(WorkerConnection, self._host, self._port, ssl=tls)
        except OSError as error:
            raise Unreachable(str(error) or type(error).__name__) from error
        return connection

    def _release(self, connection: "WorkerConnection") -> None:
        if connection.reusable:
            connection.body = bytearray()  # a tokenizer is megabytes
            self._idle[connection] = time.monotonic()
            return
        if connection.failure:
            self.close()  # the idle ones may have died unnoticed too, and each would count against a request
        connection.close()  # which is what cancels the worker's job


class WorkerConnection(asyncio.Protocol):
    """One socket to a worker, which carries one request at a time."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.status = 0
        self.body = bytearray()  # what has come of it, less the events already read
        self.failure: str | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._complete = self._keep_alive = self._has_event = False
        self._waiter: asyncio.Future[None] | None = None

    @property
    def reusable(self) -> bool:
        return self._complete and self._keep_alive and not self.failure and not self._transport.is_closing()

    def send(self, request: bytes) -> None:
        self.status, self._complete, self._has_event = 0, False, False
        self._transport.write(request)

    def close(self) -> None:
        self._transport.abort()

    async def wait_for_reply(self) -> None:
        while not self._complete:
            await self._wait()

    async def next_event(self) -> Event:
        """All the events that have come since the last call, merged into one."""
        while True:
            if self._has_event and self.status == 200:
                self._has_event = False  # or an event of megabytes would be searched again at every read
                *blocks, self.body = self.body.split(b"\n\n")
                if blocks:
                    event, *later = _parse(b"[%s]" % b",".join(block.removeprefix(b"data: ") for block in blocks))
                    for each in later:
                        merge(event, each)
                    return cast(Event, event)
            if self._complete:
                raise WorkerLost("its stream ended early") if self.status == 200 else _refusal(self)
            await self._wait()

    async def _wait(self) -> None:
        if self.failure:
            raise WorkerLost(self.failure)
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    # The rest is called by asyncio and by httptools.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # If this machine is paused, the worker hangs up unheard. Only a probe shows that to a stream, which just reads.
        with contextlib.suppress(OSError, AttributeError):  # it has closed already, or the system lacks the option
            own = transport.get_extra_info("socket")
            own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, ABANDON_SECONDS // 2)

    def connection_lost(self, exc: Exception | None) -> None:
        self.failure = self.failure or "its stream ended early"
        self._wake()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.failure = STRANGER
        if self._has_event or self._complete or self.failure:
            self._wake()

    def on_headers_complete(self) -> None:
        self.status, self._keep_alive = self._parser.get_status_code(), self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self.body += body
        self._has_event |= b"\n" in body

    def on_message_complete(self) -> None:
        self._complete = True


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()


def _parse(content: bytes | bytearray) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        raise WorkerLost(STRANGER) from None


def _refusal(connection: WorkerConnection) -> Exception:
    if connection.status == 500:  # the health checks say whether more than this job is broken
        return ApiError("The worker failed on this request. See its log.", status=500, code="worker_error")
    body = _parse(connection.body)
    message = str(body.get("error", body) if isinstance(body, dict) else body)
    if connection.status == 400 and isinstance(body, dict):
        return ApiError(message, body.get("param"), code=body.get("code"))
    return Unreachable(f"it answered {connection.status}: {message}")
