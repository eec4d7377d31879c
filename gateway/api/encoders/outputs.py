"""An encoder's outputs on their way into a reply."""

import asyncio
import math
from collections.abc import Iterable
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

CHUNK_BYTES = 2**16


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
