"""uvicorn's HTTP connection, with the limits that it lacks.

On its own it reads headers of any size, and waits for ever both for a request to arrive and for a reply to be read.
"""

import asyncio
from http import HTTPStatus

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

CLIENT_TIMEOUT = 60.0  # unless the app has a `client_timeout`
MAX_HEAD = 64 * 1024  # the request line and the headers
MAX_PIPELINED = 64
CHECKS = 6  # in each timeout. One timer for a connection costs less than one for each request or write.


class BoundedHttpProtocol(HttpToolsProtocol):
    """One client's connection, ended if its headers are too large, or it is too slow to send or to read."""

    _room = MAX_HEAD
    _awaited = 0  # checks in a row that found it waiting for the same request
    _unread = 0  # checks in a row that found none of the reply read
    _buffered = 0

    @property
    def _timeout(self) -> float:
        return getattr(self.config.app, "client_timeout", CLIENT_TIMEOUT)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._timeout / CHECKS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not self._room:
                message = f"The URL and headers are larger than {MAX_HEAD // 1024} KiB. Send less."
                self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "headers_too_large", message)
                return
            part, data = data[: self._room], data[self._room :]
            self._room -= len(part)
            super().data_received(part)
            if len(self.pipeline) > MAX_PIPELINED:
                self.transport.abort()

    def on_headers_complete(self) -> None:
        self._room, self._awaited = MAX_HEAD, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD  # the app limits a body, but not the trailers that may follow it
        super().on_body(body)

    def resume_writing(self) -> None:
        self._unread = 0
        super().resume_writing()

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _check(self) -> None:
        self._timer = self.loop.call_later(self._timeout / CHECKS, self._check)
        buffered = self.transport.get_write_buffer_size()
        self._unread = self._unread + 1 if buffered and buffered >= self._buffered else 0
        self._buffered = buffered
        # Between requests uvicorn's own timer runs, but a single byte stops it.
        waiting = not (self._answering or buffered or self.timeout_keep_alive_task)
        self._awaited = self._awaited + 1 if waiting else 0
        if self._unread > CHECKS:
            self.transport.abort()  # `close` would wait for the buffer to empty
        elif self._awaited > CHECKS and not self.transport.is_closing():
            message = f"The request's headers did not arrive within {self._timeout:g} seconds (--client-timeout)."
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, "request_timeout", message)

    def _refuse(self, status: HTTPStatus, code: str, message: str) -> None:
        if not self._answering:
            error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
            body = orjson.dumps({"error": error})
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nconnection: close\r\ncontent-type: application/json"
            self.transport.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body)
        self.transport.close()
