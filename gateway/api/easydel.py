"""POST /chat and /instruct, for clients of EasyDeL's PyTorch server."""

from typing import Annotated

from pydantic import Field
from starlette.responses import Response

from gateway.api import chat
from gateway.api.http import Call, json_reply
from gateway.api.limits import MAX_ITEMS
from gateway.api.translation import Translated, own_names, parse_chat

Pair = Annotated[list[str], Field(min_length=2, max_length=2)]  # what the user said, and what the assistant answered


class Question(Translated):
    system: str = ""
    max_tokens: int | None = Field(None, ge=1)


class InstructRequest(Question):
    instruction: str


class HistoryRequest(Question):
    prompt: str
    history: list[Pair] = Field([], max_length=MAX_ITEMS // 2 - 1)


async def instruct(call: Call) -> Response:
    body = call.parse(InstructRequest)
    return await _answer(call, body, [body.instruction], "instruction")


async def converse(call: Call) -> Response:
    body = call.parse(HistoryRequest)
    return await _answer(call, body, [*(text for pair in body.history for text in pair), body.prompt], "prompt")


async def _answer(call: Call, body: Question, texts: list[str], param: str) -> Response:
    messages = [{"role": "system", "content": body.system}] if body.system else []
    messages += [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    with own_names({r"messages\S*": param}):
        request = await parse_chat(call, body.as_chat(messages=messages, max_tokens=body.max_tokens))
        generation = await chat.start(call, request)
    async with generation:
        (answer,) = await generation.collect()
    return json_reply({"response": answer.text})
