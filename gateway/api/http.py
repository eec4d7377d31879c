"""What every route shares: the call, its JSON body and JSON replies."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema
from starlette.responses import Response

from gateway.api.access import estimate, find_model
from gateway.api.limits import MAX_NESTING, check_shape, check_unparsed, fail_fast, too_deep
from gateway.caller import Caller
from gateway.errors import ApiError
from gateway.fleet.fleet import Model
from gateway.services import Services
from workers.protocol.settings import Task

log = logging.getLogger("baton")

# An escaped backslash or a whole surrogate pair, which stay; or half a pair, in group 1.
_HALF_PAIR = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_FIELD_NAME = re.compile(r"[a-z_]{1,40}")
_MAX_REMEMBERED = 256
_LARGE = 128 * 1024
_PARSER = ThreadPoolExecutor(1, "parse")  # large bodies take turns


class Body(BaseModel):
    """A request's JSON. Types are strict, null means unset, and unknown fields pass."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        schema = handler(source)
        fail_fast(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


B = TypeVar("B", bound=Body)


@dataclass
class Call:
    services: Services
    caller: Caller
    content: bytes = field(repr=False)
    path_params: dict[str, str]
    _data: dict[str, Any] | None = field(default=None, init=False, repr=False)
    _ahead: Body | None = field(default=None, init=False, repr=False)
    _ignored: Collection[str] = field(default=(), init=False, repr=False)

    @property
    def id(self) -> str:
        return self.caller.id

    async def admit(self, name: str | None, tasks: Collection[Task]) -> Model:
        """Take a place in the queue of the model that is asked for, and return it once one of its workers is ready."""
        caller, fleet = self.caller, self.services.fleet
        find = partial(find_model, fleet, caller.key, name, tasks)
        model = find()
        # Before any waiting or tokenising, so that those are bounded too and a refusal is quick.
        caller.held.enter_context(self.services.admission.admit(model.name, caller.key))
        model = await fleet.when_ready(model, find)
        caller.held.enter_context(fleet.holding(model))
        caller.model = model.name
        if (quota := caller.key.quota) and quota.tokens and caller.tab is None:
            known = {name: value for name, value in (self._data or {}).items() if name not in self._ignored}
            if tab := quota.reserve(estimate(known, len(self.content), model, quota.tokens.per_minute)):
                caller.tab = tab
                caller.held.callback(tab.settle)
        return model

    async def read_ahead(self, kind: type[Body] | None) -> None:
        """Do the work of `parse` in a thread if the body is large, so that other streams go on."""
        if len(self.content) > _LARGE:
            loop = asyncio.get_running_loop()
            self._data = await loop.run_in_executor(_PARSER, _object, self.content)
            if kind is not None:
                self._ahead = await loop.run_in_executor(_PARSER, _validate, kind, self._data)

    def parse(self, kind: type[B]) -> B:
        """The content type is not checked, since curl's default one is a form's."""
        if self._data is None:
            self._data = _object(self.content)
        body = self._ahead if type(self._ahead) is kind else _validate(kind, self._data)
        seen, self._ignored = self.services.unknown_fields, body.model_extra or ()
        for name in self._ignored:
            shown = name if _FIELD_NAME.fullmatch(name) else "(not shown)"  # it may be a misplaced prompt or key
            if shown not in seen and len(seen) < _MAX_REMEMBERED:
                seen.add(shown)
                log.warning("Requests have a field that Baton doesn't know and ignores: %r", shown)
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


def _object(content: bytes) -> dict[str, Any]:
    if len(content) > _LARGE:
        check_unparsed(content)
    data = _loads(content)
    if not isinstance(data, dict):
        raise ApiError("The body must be a JSON object.")
    if len(content) > _LARGE or content.count(b"[") + content.count(b"{") > MAX_NESTING:
        check_shape(data)
    return data


def _validate(kind: type[B], data: dict[str, Any]) -> B:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise _explain(error) from None


def _loads(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        # JavaScript clients that cut a string inside an emoji send half of it, and Windows editors add a BOM.
        mended = _HALF_PAIR.sub(lambda match: b"\\ufffd" if match[1] else match[0], content)
    try:
        return orjson.loads(mended.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg:  # orjson's own limit, which is above ours
            raise too_deep() from None
        raise ApiError(f"The body is not valid JSON: {error}.") from None


def _explain(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in first["loc"]).lstrip(".")
    if first["type"] == "missing":
        return ApiError(f"`{param}` is required.", param, code="missing_required_parameter")
    return ApiError(f"Invalid `{param}`: {first['msg'].removeprefix('Value error, ')}.", param)
