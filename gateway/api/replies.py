"""How a generation is streamed, and the envelope that OpenAI's chat and text completions share."""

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
from gateway.text.answer import Delta, Token
from gateway.text.decoding import Vocabulary
from workers.protocol.transport import EventStream, Write

Json = dict[str, Any]

KEEP_ALIVE_SECONDS = 5.0  # proxies close idle streams
MANY_LOGPROBS = 256  # a reply with more is built in a thread, so that streams go on
_LINE_BREAKS = re.compile(b"\xc2\x85|\xe2\x80[\xa8\xa9]")  # legal in JSON, but some clients split lines at them
_DONE = b"data: [DONE]\n\n"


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

    def reply() -> Response:
        return json_reply(head | {"choices": [choice(answer) for answer in answers], "usage": _usage(generation)})

    is_large = sum(len(answer.tokens) for answer in answers) > MANY_LOGPROBS
    return await asyncio.to_thread(reply) if is_large else reply()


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

    def closing() -> bytes:
        return (event(head | {"choices": [], "usage": _usage(generation)}) if options.include_usage else b"") + _DONE

    return relay(
        call,
        generation,
        opening=lambda: chunks(opening),
        news=lambda deltas: chunks(map(choice, deltas)),
        closing=closing,
        failing=lambda error: event(error.body) + _DONE,
    )


def relay(
    call: Call,
    generation: Generation,
    *,
    opening: Callable[[], bytes],
    news: Callable[[list[Delta]], bytes],
    closing: Callable[[], bytes],
    failing: Callable[[ApiError], bytes],
) -> Response:
    """Every dialect's stream. It is kept open while it waits, and ends in exactly one closing or one error."""

    async def produce(write: Write) -> bytes:
        ticker = _Ticker(generation.wake)
        try:
            async with generation:
                data = opening()
                while not generation.done:
                    await write(data)
                    data = news(await generation.next()) or b": waiting\n\n"
            return data + closing()
        except Exception as error:
            failure = error if isinstance(error, ApiError) else unexpected(call.id)
            call.services.metrics.errors.labels(failure.status).inc()
            call.caller.error = failure.code or "server_error"
            return failing(failure)
        finally:
            ticker.handle.cancel()

    return EventStream(produce)


def event(data: Json) -> bytes:
    encoded = orjson.dumps(data)
    if not encoded.isascii():
        encoded = _LINE_BREAKS.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), encoded)
    return b"data: " + encoded + b"\n\n"


def token_logprobs(tokens: list[Token], vocabulary: Vocabulary) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        piece = vocabulary.pieces[token]
        return {"token": piece.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(piece)}

    return [
        entry(token.id, token.logprob[0]) | {"top_logprobs": [entry(*other) for other in token.logprob[1]]}
        for token in tokens
        if token.logprob
    ]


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
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
