"""What every route shares: the call, its JSON body and JSON replies."""

import logging
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.responses import Response

from gateway.caller import Caller
from gateway.errors import ApiError
from gateway.fleet.fleet import Model
from gateway.services import Services
from workers.protocol.settings import Task

log = logging.getLogger("baton")

# An escaped backslash or a whole surrogate pair, which stay; or half a pair, in group 1.
_HALF_PAIR = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_MAX_REMEMBERED = 256


class Body(BaseModel):
    """A request's JSON. Types are strict, null means unset, and unknown fields pass."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class Call:
    services: Services
    caller: Caller
    content: bytes
    path_params: dict[str, str]

    @property
    def id(self) -> str:
        return self.caller.id

    async def model(self, name: str | None, tasks: Collection[Task]) -> Model:
        """The model that the request asks for, once one of its workers is ready."""
        return await self.services.fleet.ready_model(name, tasks)

    def parse(self, kind: type[B]) -> B:
        """The content type is not checked, since curl's default one is a form's."""
        data = _loads(self.content)
        if not isinstance(data, dict):
            raise ApiError("The body must be a JSON object.")
        try:
            body = kind.model_validate(data)
        except ValidationError as error:
            raise _explain(error) from None
        seen = self.services.unknown_fields
        for name in body.model_extra or ():
            if name[:64] not in seen and len(seen) < _MAX_REMEMBERED:
                seen.add(name[:64])
                log.warning("Requests have a field that Baton doesn't know and ignores: %r", name[:64])
        return body


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[[Call], Awaitable[Response]]
    body: type[Body] | None = None  # for the OpenAPI description
    access: Literal["open", "key", "admin"] = "key"
    error_body: Callable[[ApiError], dict[str, Any]] | None = None  # for a dialect whose errors aren't OpenAI's


def json_reply(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def _loads(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        # JavaScript clients that cut a string inside an emoji send half of it, and Windows editors add a BOM.
        mended = _HALF_PAIR.sub(lambda match: b"\\ufffd" if match[1] else match[0], content)
    try:
        return orjson.loads(mended.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None


def _explain(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in first["loc"]).lstrip(".")
    if first["type"] == "missing":
        return ApiError(f"`{param}` is required.", param, code="missing_required_parameter")
    return ApiError(f"Invalid `{param}`: {first['msg'].removeprefix('Value error, ')}.", param)
