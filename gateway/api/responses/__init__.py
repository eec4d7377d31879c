"""OpenAI's Responses: POST /v1/responses, and GET and DELETE of a stored one."""

import re
from dataclasses import replace

import orjson
from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.body import MAX_ITEMS
from gateway.api.openai import chat
from gateway.api.replies import Json, json_reply
from gateway.api.responses.items import ConversationItem
from gateway.api.responses.reply import ResponseReply, overflow_stream
from gateway.api.responses.request import ResponseRequest
from gateway.api.route import PathParams
from gateway.api.translation import own_names, parse_chat
from gateway.errors import ApiError
from gateway.requests.services import Services
from gateway.requests.store import StoredResponse
from workers.common.fair_pool import in_thread

__all__ = ["ResponseRequest", "create", "delete", "retrieve"]


async def create(services: Services, caller: Caller, body: ResponseRequest) -> Response:
    fields, earlier = await in_thread(_translate, body, await _conversation(services, caller, body))
    try:
        with own_names(body.names):
            request = await parse_chat(fields)
            prompt = replace(request.prompt(), drops_oldest=body.truncation == "auto")
            generation = await chat.start(services, caller, request, prompt)
    except ApiError as error:
        if not (body.stream and error.code == "context_length_exceeded"):
            raise
        # OpenAI tells of an overflow inside the stream, and only there does Codex know it for one.
        caller.error = error.code
        services.metrics.errors.labels(error.status).inc()
        return overflow_stream(body, caller.id, error)
    return await ResponseReply(generation, body, earlier).respond(body.stream)


async def retrieve(services: Services, caller: Caller, path: PathParams) -> Response:
    return Response((await _stored(services, caller, path["id"])).response, media_type="application/json")


async def delete(services: Services, caller: Caller, path: PathParams) -> Response:
    name = path["id"]
    if not await services.records.responses.delete(caller.key.name, name):
        raise _not_stored(services, name)
    return json_reply({"id": name, "object": "response", "deleted": True})


def _translate(body: ResponseRequest, conversation: list[ConversationItem | bytes]) -> tuple[Json, tuple[bytes, ...]]:
    """The chat's fields, and the items as they are stored. A small request can name thousands, so use a thread."""
    items = [
        ConversationItem.model_validate(orjson.loads(each)) if isinstance(each, bytes) else each
        for each in conversation
    ]
    return body.translate(items), tuple(each if isinstance(each, bytes) else each.encode() for each in conversation)


async def _conversation(services: Services, caller: Caller, body: ResponseRequest) -> list[ConversationItem | bytes]:
    """The input, after the previous response's items, and with its references looked up."""
    items: list[ConversationItem | bytes] = []
    if body.previous_response_id is not None:
        previous = await _stored(services, caller, body.previous_response_id, "previous_response_id")
        items += (*previous.earlier, *previous.output)
    outputs: dict[str, tuple[bytes, ...]] = {}
    for at, item in enumerate(body.input):
        is_reference = item.type == "item_reference"
        items.append(await _referred(services, caller, outputs, item.id or "", at) if is_reference else item)
    if sum(len(each) for each in items if isinstance(each, bytes)) > services.config.settings.max_body:
        message = "The stored items are larger than the server's --max-body. Begin a shorter conversation."
        raise ApiError(message, "input", status=413, code="request_too_large")
    if len(items) > MAX_ITEMS:
        raise ApiError(f"A conversation may have at most {MAX_ITEMS} items. Begin a shorter one.", "input")
    if not items and not body.instructions:
        raise ApiError("`input` is required.", "input", code="missing_required_parameter")
    return items


async def _stored(services: Services, caller: Caller, name: str, param: str | None = None) -> StoredResponse:
    if (stored := await services.records.responses.get(caller.key.name, name)) is None:
        raise _not_stored(services, name, param)
    return stored


def _not_stored(services: Services, name: str, param: str | None = None) -> ApiError:
    until = "" if services.records.responses.database else ", until the gateway restarts"
    message = (
        f"The response {name[:64]!r} is not stored. Only recent ones are, for the key that made them{until}. "
        "Send the whole conversation in `input` instead."
    )
    status, code = (400, "previous_response_not_found") if param else (404, "response_not_found")
    return ApiError(message, param, status=status, code=code)


async def _referred(
    services: Services, caller: Caller, outputs: dict[str, tuple[bytes, ...]], item_id: str, at: int
) -> bytes:
    """The stored item with this id, which is its kind, its response and its place: msg_5f3a_0.

    `outputs` has the responses that this request has read already.
    """
    response, _, place = item_id.partition("_")[2].partition("_")
    if response not in outputs:
        stored = await services.records.responses.get(caller.key.name, f"resp_{response}")
        outputs[response] = stored.output if stored else ()
    if not re.fullmatch("[0-9]{1,9}", place) or int(place) >= len(outputs[response]):
        message = f"The item {item_id[:64]!r} is not stored. Send the item itself."
        raise ApiError(message, f"input[{at}].id", code="item_not_found")
    return outputs[response][int(place)]
