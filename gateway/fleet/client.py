"""HTTP to one worker."""

import asyncio
import ssl
from functools import cache
from typing import Any

import httpx
import orjson
from pydantic import BaseModel

from gateway.errors import ApiError
from gateway.fleet.stream import Connection, Refused, Take
from workers.protocol.messages import GenerateRequest

CONNECT_SECONDS = 5


class WorkerLost(Exception):
    """This worker can't finish the job, and another may."""


class Unreached(WorkerLost):
    """The worker never began the request, so the request is not to blame."""


class Drained(WorkerLost):
    """The worker is stopping, and has handed the answer back."""


class WorkerClient:
    def __init__(self, url: str, secret: str | None) -> None:
        self.url = url
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"authorization": f"Bearer {secret}"} if secret else {},
            # No read timeout: a queued request is silent for long. Health checks are what find a dead worker.
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=8),
            trust_env=False,  # HTTP_PROXY is for the internet, not for workers
            verify=_certificates(),
        )
        self._idle: list[Connection] = []
        self._head = b"POST /generate HTTP/1.1\r\nhost: %s\r\n" % self._http.base_url.netloc
        if secret:
            self._head += b"authorization: Bearer %s\r\n" % secret.encode()

    async def close(self) -> None:
        self._drop_idle()
        await self._http.aclose()

    async def call(self, path: str, body: BaseModel | None = None, accept: tuple[int, ...] = (200,)) -> Any:
        try:
            content = body.model_dump_json() if body else None
            response = await self._http.request("POST" if body else "GET", path, content=content)
        except httpx.HTTPError as error:
            kind = Unreached if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) else WorkerLost
            raise kind(str(error) or type(error).__name__) from error
        if response.status_code not in accept:
            raise _refusal(response.status_code, response.content)
        return _parse(response.content)

    async def generate(self, request: GenerateRequest, take: Take) -> None:
        """Pass events to `take` until it returns True."""
        body = request.model_dump_json(exclude_defaults=True).encode()
        try:
            connection = await self._connection()
        except OSError as error:
            raise Unreached(str(error) or type(error).__name__) from error
        try:
            await connection.stream(b"%scontent-length: %d\r\n\r\n%s" % (self._head, len(body), body), take)
        except Refused as refused:
            raise _refusal(refused.status, refused.content) from None
        except OSError as error:
            self._drop_idle()  # they may have died unnoticed too, and each would count against the request that took it
            raise WorkerLost(str(error) or type(error).__name__) from error

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connection(self) -> Connection:
        while self._idle:
            if (connection := self._idle.pop()).usable:
                return connection
            connection.close()
        url = self._http.base_url
        secure = url.scheme == "https"
        async with asyncio.timeout(CONNECT_SECONDS):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self._idle),
                url.host,
                url.port or (443 if secure else 80),
                ssl=_certificates() if secure else None,
            )
        return connection


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()


def _parse(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        raise WorkerLost("it does not answer like a Baton worker") from None


def _refusal(status: int, content: bytes) -> Exception:
    body = _parse(content)
    message = str(body.get("error", body) if isinstance(body, dict) else body)
    if status == 400 and isinstance(body, dict):
        return ApiError(message, body.get("param"), code=body.get("code"))
    return Unreached(f"it answered {status}: {message}")
