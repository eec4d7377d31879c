"""OpenAI's Responses: POST /v1/responses, and GET and DELETE of a stored one."""

import asyncio
import re

import orjson
from starlette.responses import Response

from gateway.api import chat
from gateway.api.http import Call, json_reply
from gateway.api.limits import MAX_ITEMS
from gateway.api.replies import Json
from gateway.api.responses.items import Item
from gateway.api.responses.reply import Reply
from gateway.api.responses.request import NAMES, ResponseRequest
from gateway.api.translation import own_names, parse_chat
from gateway.errors import ApiError
from gateway.store import Stored

__all__ = ["ResponseRequest", "create", "delete", "retrieve"]


async def create(call: Call) -> Response:
    body = call.parse(ResponseRequest)
    fields, earlier = await asyncio.to_thread(_translate, body, _conversation(call, body))
    with own_names(NAMES):
        generation = await chat.start(call, await parse_chat(call, fields))
    return await Reply(call, generation, body, earlier).respond(body.stream)


async def retrieve(call: Call) -> Response:
    return Response(_stored(call, call.path_params["id"]).response, media_type="application/json")


async def delete(call: Call) -> Response:
    name = call.path_params["id"]
    _stored(call, name)
    call.services.store.delete(call.caller.key.name, name)
    return json_reply({"id": name, "object": "response", "deleted": True})


def _translate(body: ResponseRequest, conversation: list[Item | bytes]) -> tuple[Json, tuple[bytes, ...]]:
    """The chat's fields, and the items as they are stored. A small request can name thousands, so use a thread."""
    items = [Item.model_validate(orjson.loads(each)) if isinstance(each, bytes) else each for each in conversation]
    return body.translate(items), tuple(each if isinstance(each, bytes) else each.encode() for each in conversation)


def _conversation(call: Call, body: ResponseRequest) -> list[Item | bytes]:
    """The input, after the previous response's items, and with its references looked up."""
    items: list[Item | bytes] = []
    if body.previous_response_id is not None:
        previous = _stored(call, body.previous_response_id, "previous_response_id")
        items += (*previous.earlier, *previous.output)
    for at, item in enumerate(body.input):
        items.append(_referred(call, item.id or "", f"input[{at}].id") if item.type == "item_reference" else item)
    if sum(len(each) for each in items if isinstance(each, bytes)) > call.services.settings.max_body:
        message = "The stored items are larger than the server's --max-body. Begin a shorter conversation."
        raise ApiError(message, "input", status=413, code="request_too_large")
    if len(items) > MAX_ITEMS:
        raise ApiError(f"A conversation may have at most {MAX_ITEMS} items. Begin a shorter one.", "input")
    if not items and not body.instructions:
        raise ApiError("`input` is required.", "input", code="missing_required_parameter")
    return items


def _stored(call: Call, name: str, param: str | None = None) -> Stored:
    if (stored := call.services.store.get(call.caller.key.name, name)) is None:
        message = (
            f"The response {name[:64]!r} is not stored. Only recent ones are, for the key that made them, until the "
            "gateway restarts. Send the whole conversation in `input` instead."
        )
        status, code = (400, "previous_response_not_found") if param else (404, "response_not_found")
        raise ApiError(message, param, status=status, code=code)
    return stored


def _referred(call: Call, item_id: str, param: str) -> bytes:
    """An item's id is its kind, its response and its place: msg_5f3a_0."""
    response, _, place = item_id.partition("_")[2].partition("_")
    stored = call.services.store.get(call.caller.key.name, f"resp_{response}")
    if stored is None or not re.fullmatch("[0-9]{1,9}", place) or int(place) >= len(stored.output):
        raise ApiError(f"The item {item_id[:64]!r} is not stored. Send the item itself.", param, code="item_not_found")
    return stored.output[int(place)]
