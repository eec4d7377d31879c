"""The HTTP plumbing that the gateway and workers share."""

import asyncio
import contextlib
import errno
import hmac
import ipaddress
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from workers.common.connection import BoundedHttpProtocol
from workers.common.errors import StartupError

T = TypeVar("T")
Write = Callable[[bytes], Awaitable[None]]


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Take it before anything slow happens, so that a busy port is reported at once."""
    _raise_file_limit()
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is already in use. Stop what uses it, or choose another --port.") from None
        raise StartupError(f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port.") from None


def _raise_file_limit() -> None:
    """Allow more open files. Every stream holds sockets, and the usual soft limit is 1,024, or 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard if hard > 0 else 10240, 65536)), hard))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def clean_secret(value: str | None, name: str) -> str | None:
    """The secret, without the newline that one from a file ends in. The error never shows the value."""
    if value is None:
        return None
    if not (secret := value.strip()) or not (secret.isascii() and secret.isprintable()):
        raise StartupError(f"{name} must be printable ASCII, and not empty. Correct it, or leave it unset.")
    return secret


def has_bearer(scope: Scope, secret: str) -> bool:
    scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), secret.encode())


def http_server(app: ASGIApp, grace: float | None = None) -> uvicorn.Server:
    """A uvicorn server. Once told to stop, it cuts off the requests that still run after `grace` seconds."""
    config = uvicorn.Config(
        app,
        http=BoundedHttpProtocol,
        log_config=None,  # or it would replace the handler that `configure_logging` gave it
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than clients keep theirs, so that none reuses a connection as it closes
        timeout_graceful_shutdown=grace,  # type: ignore[arg-type]  # it goes to asyncio, which takes a float
    )
    return uvicorn.Server(config)


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


async def until_disconnect(receive: Receive, work: Awaitable[None]) -> None:
    """Run `work`, and cancel it if the client hangs up. The request's body must have been read."""

    async def watch(scope: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:  # asyncio's only cancel scope
            watcher = asyncio.create_task(watch(scope))
            try:
                await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if not scope.expired():
            raise


class EventStream(Response):
    """Server-sent events from a function that writes them. Run it inside `until_disconnect`."""

    def __init__(self, produce: Callable[[Write], Awaitable[bytes]]) -> None:
        """`produce` returns its last events instead of writing them, which saves a system call."""
        self.produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": await self.produce(write)})
