"""The envelope that OpenAI's chat and text completions share, plain or streamed."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

import orjson
from starlette.responses import Response

from gateway.api.http import Call, json_reply
from gateway.api.options import StreamOptions
from gateway.errors import ApiError, unexpected
from gateway.generation import Generation
from gateway.text.answer import Delta
from workers.protocol.transport import EventStream, Write

Json = dict[str, Any]

KEEP_ALIVE_SECONDS = 5.0  # proxies close idle streams
_LINE_BREAKS = re.compile(b"\xc2\x85|\xe2\x80[\xa8\xa9]")  # legal in JSON, but some clients split lines at them


def envelope(kind: str, reply_id: str, generation: Generation) -> Json:
    return {
        "id": reply_id,
        "object": kind,
        "created": int(time.time()),
        "model": generation.model.name,
        "system_fingerprint": f"fp_{generation.model.handshake.fingerprint}",
    }


async def plain_reply(generation: Generation, head: Json, choice: Callable[[Delta], Json]) -> Response:
    async with generation:
        answers = await generation.collect()
    return json_reply(head | {"choices": [choice(answer) for answer in answers], "usage": _usage(generation)})


def streamed_reply(
    call: Call,
    generation: Generation,
    head: Json,
    options: StreamOptions,
    choice: Callable[[Delta], Json],
    opening: Iterable[Json] = (),
) -> Response:
    def chunks(choices: Iterable[Json]) -> bytes:
        tail: Json = {"usage": None} if options.include_usage else {}
        if options.continuous_usage_stats:
            tail = {"usage": _usage(generation)}
        return b"".join(event({**head, "choices": [each], **tail}) for each in choices)

    async def produce(write: Write) -> bytes:
        ticker = _Ticker(generation.wake)
        try:
            async with generation:
                data = chunks(opening)
                while not generation.done:
                    await write(data)
                    data = chunks(map(choice, await generation.next())) or b": waiting\n\n"
            if options.include_usage:
                data += event(head | {"choices": [], "usage": _usage(generation)})
        except Exception as error:
            failure = error if isinstance(error, ApiError) else unexpected(call.id)
            call.services.metrics.errors.labels(failure.status).inc()
            data = event(failure.body)
        finally:
            ticker.handle.cancel()
        return data + b"data: [DONE]\n\n"

    return EventStream(produce)


def event(data: Json) -> bytes:
    encoded = orjson.dumps(data)
    if not encoded.isascii():
        encoded = _LINE_BREAKS.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), encoded)
    return b"data: " + encoded + b"\n\n"


class _Ticker:
    """One timer for each stream, which costs less than a timeout around each wait."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self.handle = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._fire)

    def _fire(self) -> None:
        self._tick()
        self.handle = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._fire)


def _usage(generation: Generation) -> Json:
    usage = generation.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
