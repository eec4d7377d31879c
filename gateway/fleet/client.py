"""HTTP to one worker."""

import ssl
from collections.abc import Callable
from functools import cache
from typing import Any

import httpx
import orjson
from pydantic import BaseModel

from gateway.errors import ApiError
from workers.protocol.messages import Event, GenerateRequest, merge


class WorkerLost(Exception):
    """This worker can't finish the job, and another may."""


class WorkerClient:
    def __init__(self, url: str, secret: str | None) -> None:
        self.url = url
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"authorization": f"Bearer {secret}"} if secret else {},
            # No read timeout: a queued request is silent for long. Health checks are what find a dead worker.
            timeout=httpx.Timeout(None, connect=5),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=8),
            trust_env=False,  # HTTP_PROXY is for the internet, not for workers
            verify=_certificates(),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def call(self, path: str, body: BaseModel | None = None, accept: tuple[int, ...] = (200,)) -> Any:
        try:
            content = body.model_dump_json() if body else None
            response = await self._http.request("POST" if body else "GET", path, content=content)
        except httpx.HTTPError as error:
            raise WorkerLost(str(error) or type(error).__name__) from error
        if response.status_code not in accept:
            raise _refusal(response.status_code, response.content)
        return _parse(response.content)

    async def generate(self, request: GenerateRequest, take: Callable[[Event], bool]) -> None:
        """Pass events to `take` until it returns True. Events that arrive together are passed as one."""
        try:
            async with self._http.stream("POST", "/generate", content=request.model_dump_json()) as response:
                if response.status_code != 200:
                    raise _refusal(response.status_code, await response.aread())
                rest = b""
                async for data in response.aiter_raw():
                    *blocks, rest = (rest + data).split(b"\n\n")
                    event = Event()
                    for block in blocks:
                        merge(event, _parse(block.removeprefix(b"data: ")))
                    if event and take(event):
                        return
        except httpx.HTTPError as error:
            raise WorkerLost(str(error) or type(error).__name__) from error
        raise WorkerLost("its stream ended early")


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
    return ApiError(message, body.get("param")) if status == 400 else WorkerLost(f"it answered {status}: {message}")
