"""What the encoders' routes share: their options, and a reply that is written as it is made."""

import asyncio
import math
from collections.abc import Iterable
from typing import Any

import orjson
from pydantic import Field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.access.keys import Caller
from gateway.api.body import Body
from gateway.fleet.fleet import ServedModel
from gateway.requests.encode import EncoderBatch
from gateway.requests.services import Services

MAX_INPUTS = 2048
CHUNK_BYTES = 2**16


class EncoderOptions(Body):
    model: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # vLLM's: truncate to this many, or with -1 to the limit
    user: Any = None  # accepted, with no effect

    def batch(self, services: Services, caller: Caller, model: ServedModel, param: str) -> EncoderBatch:
        # Only for an embedder: a tagger reads a long input whole, and would lose all but its first window.
        by_default = services.config.settings.truncate_inputs and model.handshake.task == "embed"
        truncate = by_default if self.truncate is None else self.truncate
        return EncoderBatch(services, caller, model, param, truncate, self.truncate_prompt_tokens)


class ListReply(Response):
    """`head` with a `data` list that is written as it is made: as JSON, vectors take five times their own size."""

    def __init__(self, head: dict[str, Any], data: Iterable[dict[str, Any]]) -> None:
        self.head = head
        self.data = data

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        chunk = bytearray(orjson.dumps(self.head).removesuffix(b"}") + b',"data":[')
        for index, item in enumerate(self.data):
            chunk += (b"," if index else b"") + orjson.dumps(item)
            if len(chunk) > CHUNK_BYTES:
                await send({"type": "http.response.body", "body": bytes(chunk), "more_body": True})
                chunk.clear()
                await asyncio.sleep(0)  # `send` gives way only to a slow reader
        await send({"type": "http.response.body", "body": bytes(chunk + b"]}")})


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))  # past that, exp overflows
