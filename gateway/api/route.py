"""A route: what the server needs to know of a handler."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel
from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.body import Body
from gateway.errors import ApiError
from gateway.requests.services import Services

PathParams = dict[str, str]
Handler = Callable[[Services, Caller, Any], Awaitable[Response]]


@dataclass(frozen=True)
class Route:
    """One method of one path. The handler's last argument is the parsed `body` or `query`, or the PathParams."""

    method: str
    path: str
    handler: Handler
    body: type[Body] | None = None
    access: Literal["open", "key", "admin"] = "key"
    error_body: Callable[[ApiError], dict[str, Any]] | None = None  # for a dialect whose errors aren't OpenAI's
    default_body: bytes = b""  # what an empty one stands for
    query: type[BaseModel] | None = None
