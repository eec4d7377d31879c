"""A request's JSON body: its limits, its parsing, and the errors that name its fields."""

import codecs
import logging
import re
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import orjson
from pydantic import AfterValidator, BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema

from gateway.access.keys import Demand
from gateway.errors import ApiError
from workers.common.fair_pool import FairPool

log = logging.getLogger("baton")

MAX_ITEMS = 16384  # messages, or parts of one
MAX_NESTING = 128
MAX_VALUES = 2**18  # each costs time to validate; lists of token ids cost little, and don't count

_LENGTH_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# An escaped backslash or a whole surrogate pair, which stay; or half a pair, in group 1.
_HALF_PAIR = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_NOT_MARKS = bytes(set(range(256)) - set(b'"[{'))
_FIELD_NAME = re.compile(r"[a-z_]{1,40}")
_MAX_REMEMBERED = 256
_LARGE = 128 * 1024
_PARSER = FairPool(1, "parse")  # a key's large bodies take turns
_unknown_fields: set[str] = set()  # those already logged


def _fail_fast(schema: object) -> None:
    """Make a pydantic schema's lists and dicts stop at their first bad item. Millions of errors take gigabytes."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for name, part in schema.items() if name != "default"]
    if isinstance(schema, list | tuple):
        for part in schema:
            _fail_fast(part)


class Body(BaseModel):
    """A request's JSON. Types are strict, null means unset, and unknown fields pass."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        schema = handler(source)
        _fail_fast(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def refused(reason: str, *harmless: object) -> AfterValidator:
    """For a field that Baton can't honour. Only the `harmless` values pass, which ask for nothing."""

    def check(value: object) -> object:
        if value not in harmless:
            raise ValueError(f"{reason}; leave it out")
        return value

    return AfterValidator(check)


B = TypeVar("B", bound=Body)
Q = TypeVar("Q", bound=BaseModel)


async def parse(kind: type[B], content: bytes) -> B:
    """The checked body. Its content type doesn't matter, since curl's default one is a form's."""
    # A large one in a thread, so that streams go on.
    body = await _PARSER.run(_parse, kind, content) if len(content) > _LARGE else _parse(kind, content)
    for name in body.model_extra or ():
        shown = name if _FIELD_NAME.fullmatch(name) else "(not shown)"  # it may be a misplaced prompt or key
        if shown not in _unknown_fields and len(_unknown_fields) < _MAX_REMEMBERED:
            _unknown_fields.add(shown)
            log.warning("Requests have a field that Baton doesn't know and ignores: %r", shown)
    return body


def parse_query(kind: type[Q], query: bytes) -> Q:
    """The checked parameters of a URL."""
    values: dict[str, str] = {}
    for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        if name not in kind.model_fields or name in values:
            raise ApiError(f"The parameters are {', '.join(kind.model_fields)}. Give each at most once.", name[:64])
        values[name] = value
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise _explain(error) from None


def demand(body: Body, size: int) -> Demand:
    """What a body asks for, by the fields that its own dialect has."""
    fields = vars(body)
    length = next((fields[name] for name in _LENGTH_FIELDS if fields.get(name) is not None), None)
    prompt = fields.get("prompt")
    prompts = len(prompt) if prompt and isinstance(prompt, list) else 1
    return Demand(size, length, prompts * fields.get("n", 1), fields.get("ignore_eos", False))


def _object(content: bytes) -> dict[str, Any]:
    if len(content) > _LARGE:
        _check_unparsed(content)
    data = _loads(content)
    if not isinstance(data, dict):
        raise ApiError("The body must be a JSON object.")
    if len(content) > _LARGE or content.count(b"[") + content.count(b"{") > MAX_NESTING:
        _check_shape(data)
    return data


def _parse(kind: type[B], content: bytes) -> B:
    try:
        return kind.model_validate(_object(content))
    except ValidationError as error:
        raise _explain(error) from None


def _loads(content: bytes) -> Any:
    text = memoryview(content)[3 * content.startswith(codecs.BOM_UTF8) :]  # Windows editors add one
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    # JavaScript clients that cut a string inside an emoji send half of it. `sub` would take 200 bytes for each match.
    mended = bytearray(text)
    for match in _HALF_PAIR.finditer(text):
        if match[1]:
            mended[match.start() : match.end()] = b"\\ufffd"
    try:
        return orjson.loads(mended)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg:  # orjson's own limit, which is above ours
            raise _too_deep() from None
        raise ApiError(f"The body is not valid JSON: {error}.") from None


def _explain(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in first["loc"]).lstrip(".")
    if first["type"] == "missing":
        return ApiError(f"`{param}` is required.", param, code="missing_required_parameter")
    return ApiError(f"Invalid `{param}`: {first['msg'].removeprefix('Value error, ')}.", param)


def _check_unparsed(content: bytes) -> None:
    """Refuse early what `_check_shape` would: to parse millions of objects stops every thread for a second."""
    if content.count(b'"') + content.count(b"[") + content.count(b"{") > MAX_VALUES:
        marks = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
        # A value and its name have four quotes, and every other run between quotes is outside the strings.
        if marks.count(b'"') > 4 * MAX_VALUES or sum(map(len, marks.split(b'"')[::2])) > MAX_VALUES + 1:
            raise _too_many()


def _check_shape(data: dict[str, Any]) -> None:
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
    raise _too_deep()


def _too_many() -> ApiError:
    message = f"The body has more than {MAX_VALUES} JSON values, token ids aside. Send less."
    return ApiError(message, code="too_many_values")


def _too_deep() -> ApiError:
    return ApiError(f"The body's JSON is nested more than {MAX_NESTING} levels deep. Flatten it.", code="too_deep")
