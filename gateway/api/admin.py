"""The routes that need the administrator's key."""

import asyncio
import contextlib
from functools import partial
from typing import Any

from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.body import Body
from gateway.api.replies import DONE, KEEP_ALIVE_SECONDS, WAITING, event, json_reply
from gateway.errors import ApiError, unexpected
from gateway.requests.services import Services
from gateway.supervisor.reload import Reloader
from gateway.supervisor.source import progress_listener
from workers.common.transport import EventStream, Write


class ReloadRequest(Body):
    stream: bool = False


async def reload(services: Services, caller: Caller, body: ReloadRequest) -> Response:
    """Read the server's own config file again. With `stream`, events tell the progress, and the last the outcome."""
    if body.model_extra:
        raise ApiError("A reload takes no settings. Write them in the server's config file.")
    if (reloader := services.reloader) is None:
        raise ApiError("This server has no config to read again.", status=409, code="reload_failed")
    return EventStream(partial(_narrate, caller, reloader)) if body.stream else json_reply(await reloader.reload())


async def _narrate(caller: Caller, reloader: Reloader[Any], write: Write) -> bytes:
    events: asyncio.Queue[dict[str, Any]] = asyncio.Queue()

    async def work() -> None:
        progress_listener.set(lambda line: events.put_nowait({"progress": line}))
        try:
            events.put_nowait(await reloader.reload())
        except Exception as error:
            failure = error if isinstance(error, ApiError) else unexpected(caller.id)
            caller.error = failure.code
            events.put_nowait(failure.body)

    async with asyncio.TaskGroup() as group:
        group.create_task(work())
        while True:
            data = WAITING
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    news = await events.get()
                data = event(news)
                if "progress" not in news:
                    return data + DONE
            await write(data)
