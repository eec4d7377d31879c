"""Anthropic's Messages: POST /v1/messages and /v1/messages/count_tokens."""

from dataclasses import replace

from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.anthropic.reply import MessageReply, error_body
from gateway.api.anthropic.request import CountRequest, MessagesRequest
from gateway.api.openai import chat
from gateway.api.replies import json_reply
from gateway.api.translation import own_names, parse_chat
from gateway.requests.prepare import render_chat
from gateway.requests.services import Services

__all__ = ["CountRequest", "MessagesRequest", "count", "create", "error_body"]


async def create(services: Services, caller: Caller, body: MessagesRequest) -> Response:
    with own_names(body.names):
        request = await parse_chat(body.translate(stop=body.stop_sequences))
        request.max_tokens = body.max_tokens  # after the check, since a chat's can't be 0
        prompt = replace(request.prompt(), inline_tools=body.toolset.inline)
        generation = await chat.start(services, caller, request, prompt)
    return await MessageReply(generation, body).respond(body.stream)


async def count(services: Services, caller: Caller, body: CountRequest) -> Response:
    with own_names(body.names):
        fields = body.translate()
        if fields["messages"] and "tool_calls" in fields["messages"][-1]:  # it has no answer, but it has a length
            fields["continue_final_message"] = False
        prompt = replace((await parse_chat(fields)).prompt(), inline_tools=body.toolset.inline)
        _, ids = await render_chat(services, caller, prompt)
    return json_reply({"input_tokens": len(ids)})
