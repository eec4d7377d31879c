"""Anthropic's Messages: POST /v1/messages and /v1/messages/count_tokens."""

from starlette.responses import Response

from gateway.api import chat
from gateway.api.anthropic.reply import Reply, error_body
from gateway.api.anthropic.request import NAMES, CountRequest, MessagesRequest
from gateway.api.http import Call, json_reply
from gateway.api.translation import own_names, parse_chat
from gateway.errors import ApiError

__all__ = ["CountRequest", "MessagesRequest", "count", "create", "error_body"]


async def create(call: Call) -> Response:
    body = call.parse(MessagesRequest)
    if body.messages[-1].role == "assistant":
        message = "The last of `messages` is the assistant's, and prefill is not supported. Use `output_config.format`"
        raise ApiError(f"{message} to shape the answer, or /v1/completions to continue a text.", "messages")
    with own_names(NAMES):
        request = await parse_chat(call, body.translate(max_tokens=body.max_tokens, stop=body.stop_sequences))
        generation = await chat.start(call, request)
    return await Reply(call, generation, body).respond(body.stream)


async def count(call: Call) -> Response:
    body = call.parse(CountRequest)
    with own_names(NAMES):
        _, prompt = await chat.render(call, await parse_chat(call, body.translate()))
    return json_reply({"input_tokens": len(prompt)})
