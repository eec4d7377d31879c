"""How a generation becomes a reply: the stream that every dialect shares, and OpenAI's envelope of choices."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import orjson
from starlette.responses import Response

from gateway.errors import ApiError, unexpected
from gateway.requests.generate import Generation
from gateway.text.answer import Delta, Token
from gateway.text.vocabulary import Vocabulary
from workers.common.fair_pool import in_thread
from workers.common.transport import EventStream, Write

Json = dict[str, Any]

KEEP_ALIVE_SECONDS = 5.0  # proxies close idle streams
MANY_LOGPROBS = 256  # a reply with more is built in a thread, so that streams go on
_LINE_BREAKS = re.compile(b"\xc2\x85|\xe2\x80[\xa8\xa9]")  # legal in JSON, but some clients split lines at them
DONE = b"data: [DONE]\n\n"
WAITING = b": waiting\n\n"


class Reply(ABC):
    """A generation in one dialect's words. A subclass says what to send; this keeps the stream's rules."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.request_id = generation.caller.id

    @abstractmethod
    async def plain(self) -> Response:
        """The reply when it is not streamed."""

    @abstractmethod
    def opening(self) -> bytes: ...
    @abstractmethod
    def news(self, deltas: list[Delta]) -> bytes: ...
    @abstractmethod
    def closing(self) -> bytes: ...
    @abstractmethod
    def failing(self, error: ApiError) -> bytes: ...

    def idle(self) -> bytes:
        """What keeps a stream open while there is no news."""
        return WAITING

    async def last_events(self, news: bytes, write: Write) -> bytes:
        """The last news and the closing, which go out together unless a dialect must wait between them."""
        return news + self.closing()

    async def respond(self, stream: bool) -> Response:
        return EventStream(self._stream) if stream else await self.plain()

    async def _stream(self, write: Write) -> bytes:
        """Write the events. The stream is kept open while it waits, and ends in exactly one closing or one error."""
        generation = self.generation
        self._keep_alive()
        try:
            async with generation.running():
                data = self.opening()
                while not generation.done:
                    await write(data)
                    deltas = await generation.next()
                    if _is_large(deltas):
                        data = await in_thread(self.news, deltas) or WAITING
                    else:
                        data = (self.news(deltas) or WAITING) if deltas else self.idle()
            return await self.last_events(data, write)
        except Exception as error:
            failure = error if isinstance(error, ApiError) else unexpected(self.request_id)
            generation.services.metrics.errors.labels(failure.status).inc()
            generation.caller.error = failure.code or "server_error"
            return self.failing(failure)
        finally:
            self._timer.cancel()

    def _keep_alive(self) -> None:
        """Wake the stream now and then. One timer costs less than a timeout around each wait."""
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)

    def _tick(self) -> None:
        self.generation.wake()
        self._keep_alive()


class ChoicesReply(Reply):
    """A reply in OpenAI's envelope, whole or in chunks. A subclass says what one choice looks like."""

    def __init__(
        self, generation: Generation, kind: str, id_prefix: str, include_usage: bool, continuous_usage: bool
    ) -> None:
        super().__init__(generation)
        self._include_usage = include_usage
        self._continuous_usage = continuous_usage
        self._head = {
            "id": f"{id_prefix}-{self.request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": generation.model.public_name,
            "system_fingerprint": f"fp_{generation.model.handshake.fingerprint}{generation.model.adapter[:8]}",
        }

    @abstractmethod
    def whole(self, answer: Delta) -> Json:
        """A choice of a plain reply."""

    @abstractmethod
    def part(self, delta: Delta) -> Json:
        """A choice of a chunk."""

    async def plain(self) -> Response:
        answers = await self.generation.collect()

        def reply() -> Response:
            return json_reply(self._head | {"choices": list(map(self.whole, answers)), "usage": self._usage()})

        return await in_thread(reply) if _is_large(answers) else reply()

    def opening(self) -> bytes:
        return b""

    def news(self, deltas: list[Delta]) -> bytes:
        return self.chunks(map(self.part, deltas))

    def closing(self) -> bytes:
        return (event(self._head | {"choices": [], "usage": self._usage()}) if self._include_usage else b"") + DONE

    def failing(self, error: ApiError) -> bytes:
        return event(error.body) + DONE

    def chunks(self, choices: Iterable[Json]) -> bytes:
        tail: Json = {"usage": None} if self._include_usage else {}
        if self._continuous_usage:
            tail = {"usage": self._usage()}
        return b"".join(event({**self._head, "choices": [each], **tail}) for each in choices)

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def _is_large(deltas: list[Delta]) -> bool:
    return sum(len(delta.tokens) for delta in deltas) > MANY_LOGPROBS


def json_reply(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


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
