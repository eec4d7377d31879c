"""The routes that need the administrator's key."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.responses import Response

from gateway.api.http import Body, Call, json_reply
from gateway.api.replies import KEEP_ALIVE_SECONDS, event
from gateway.errors import ApiError, unexpected
from gateway.fleet import progress
from workers.protocol.transport import EventStream, Write


class ReloadRequest(Body):
    stream: bool = False


async def reload(call: Call) -> Response:
    """Read the server's own config file again. With `stream`, events tell the progress, and the last the outcome."""
    body = call.parse(ReloadRequest) if call.content else ReloadRequest()
    if body.model_extra:
        raise ApiError("A reload takes no settings. Write them in the server's config file.")
    if (run := call.services.reload) is None:
        raise ApiError("This server has no config to read again.", status=409, code="reload_failed")
    return EventStream(partial(_narrate, call, run)) if body.stream else json_reply(await run())


async def _narrate(call: Call, run: Callable[[], Awaitable[dict[str, Any]]], write: Write) -> bytes:
    events: asyncio.Queue[dict[str, Any]] = asyncio.Queue()

    async def work() -> None:
        progress.listener.set(lambda line: events.put_nowait({"progress": line}))
        try:
            events.put_nowait(await run())
        except Exception as error:
            failure = error if isinstance(error, ApiError) else unexpected(call.id)
            call.caller.error = failure.code
            events.put_nowait(failure.body)

    task = asyncio.create_task(work())
    try:
        while True:
            data = b": waiting\n\n"
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    news = await events.get()
                data = event(news)
                if "progress" not in news:
                    return data + b"data: [DONE]\n\n"
            await write(data)
    finally:
        task.cancel()
