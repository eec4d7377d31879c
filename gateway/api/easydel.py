"""POST /chat and /instruct, for clients of EasyDeL's PyTorch server."""

from typing import Annotated

from pydantic import Field
from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.body import MAX_ITEMS
from gateway.api.openai import chat
from gateway.api.replies import json_reply
from gateway.api.translation import TranslatedRequest, own_names, parse_chat
from gateway.requests.services import Services

Pair = Annotated[list[str], Field(min_length=2, max_length=2)]  # what the user said, and what the assistant answered


class Question(TranslatedRequest):
    system: str = ""
    max_tokens: int | None = Field(None, ge=1)


class InstructRequest(Question):
    instruction: str


class HistoryRequest(Question):
    prompt: str
    history: list[Pair] = Field([], max_length=MAX_ITEMS // 2 - 1)


async def instruct(services: Services, caller: Caller, body: InstructRequest) -> Response:
    return await _answer(services, caller, body, [body.instruction], "instruction")


async def converse(services: Services, caller: Caller, body: HistoryRequest) -> Response:
    return await _answer(
        services, caller, body, [*(text for pair in body.history for text in pair), body.prompt], "prompt"
    )


async def _answer(services: Services, caller: Caller, body: Question, texts: list[str], param: str) -> Response:
    messages = [{"role": "system", "content": body.system}] if body.system else []
    messages += [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    with own_names({r"messages\S*": param}):
        request = await parse_chat(body.as_chat(messages=messages, max_tokens=body.max_tokens))
        generation = await chat.start(services, caller, request)
    (answer,) = await generation.collect()
    return json_reply({"response": answer.text})
