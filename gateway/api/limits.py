"""The limits that hold for every request's body: its size, its time and its shape."""

import asyncio
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from gateway.auth import Headers
from gateway.config import ServerSettings
from gateway.errors import ApiError
from workers.protocol.units import format_size

MAX_ITEMS = 16384  # messages, or parts of one
MAX_NESTING = 128
MAX_VALUES = 2**18  # each costs time to validate; lists of token ids cost little, and don't count


async def read_body(receive: Receive, headers: Headers, settings: ServerSettings) -> bytes:
    content = bytearray()
    try:
        if int(headers.get(b"content-length", 0)) <= settings.max_body:
            async with asyncio.timeout(settings.client_timeout):
                while len(content) <= settings.max_body:
                    if (part := await receive())["type"] == "http.disconnect":
                        raise ClientDisconnect
                    content += part["body"]
                    if not part["more_body"] and len(content) <= settings.max_body:
                        return bytes(content)
    except TimeoutError:
        limit = f"{settings.client_timeout:g} seconds"
        message = f"The body did not arrive within {limit}. Send it faster, or raise the server's --client-timeout."
        raise ApiError(message, status=408, code="request_timeout") from None
    message = f"The body is larger than {format_size(settings.max_body)}. Send less, or raise the server's --max-body."
    raise ApiError(message, status=413, code="request_too_large")


def check_unparsed(content: bytes) -> None:
    """Refuse early what `check_shape` would: to parse millions of objects stops every thread for a second."""
    if content.count(b'"') + content.count(b"[") + content.count(b"{") > MAX_VALUES:
        unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
        if unescaped.count(b'"') > 4 * MAX_VALUES:  # a value and its name have four
            raise _too_many()
        structure = b"".join(unescaped.split(b'"')[::2])
        if structure.count(b"[") + structure.count(b"{") > MAX_VALUES + 1:
            raise _too_many()


def check_shape(data: dict[str, Any]) -> None:
    level: list[Any] = [data]
    values = 0
    for _ in range(MAX_NESTING):
        inner: list[Any] = []
        for each in level:
            if type(each) is dict:
                inner += each.values()
            elif each and (type(each[0]) is not int or set(map(type, each)) != {int}):
                inner += each
        if (values := values + len(inner)) > MAX_VALUES:
            raise _too_many()
        if not (level := [each for each in inner if type(each) in (dict, list)]):
            return
    raise too_deep()


def fail_fast(schema: object) -> None:
    """Make a pydantic schema's lists and dicts stop at their first bad item. Millions of errors take gigabytes."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for name, part in schema.items() if name != "default"]
    if isinstance(schema, list | tuple):
        for part in schema:
            fail_fast(part)


def _too_many() -> ApiError:
    message = f"The body has more than {MAX_VALUES} JSON values, token ids aside. Send less."
    return ApiError(message, code="too_many_values")


def too_deep() -> ApiError:
    return ApiError(f"The body's JSON is nested more than {MAX_NESTING} levels deep. Flatten it.", code="too_deep")
