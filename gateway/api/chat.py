"""POST /v1/chat/completions"""

from typing import Any, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from gateway.api.http import Call
from gateway.api.messages import Message
from gateway.api.options import Options, prepare
from gateway.api.replies import Json, envelope, plain_reply, streamed_reply
from gateway.errors import ApiError
from gateway.fleet.fleet import Model
from gateway.generation import Generation
from gateway.text.answer import Delta
from gateway.text.decoding import Vocabulary


class ChatRequest(Options):
    messages: list[Message] = Field(min_length=1, max_length=16384)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    parallel_tool_calls: bool = True

    # Accepted, with no effect on the text.
    safety_identifier: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    verbosity: Any = None
    prediction: Any = None

    # Refused, unless they ask for nothing.
    tools: Any = None
    tool_choice: Any = None
    functions: Any = None
    function_call: Any = None
    modalities: Any = None
    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None

    @field_validator("tools", "tool_choice", "functions", "function_call")
    @classmethod
    def _no_tools(cls, value: Any) -> Any:
        if value not in ([], "none", "auto"):
            raise ValueError("tool calls are not supported yet; leave it out")
        return value

    @field_validator("modalities", "audio", "web_search_options", "moderation")
    @classmethod
    def _unsupported(cls, value: Any) -> Any:
        if value != ["text"]:
            raise ValueError("Baton only generates text, and does not support this; leave it out")
        return value


async def render(call: Call, body: ChatRequest) -> tuple[Model, list[int]]:
    """The model and the prompt that a chat comes to."""
    for index, message in enumerate(body.messages):
        if message.content is None and message.role != "assistant":
            raise ApiError(f"A {message.role} message needs `content`.", f"messages[{index}].content")
    model = await call.model(body.model, ["generate"])
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    messages = [message.for_template() for message in body.messages]
    prompt = await model.tokenizer.encode_chat(messages, effort | body.chat_template_kwargs, model.max_context)
    return model, prompt


async def start(call: Call, body: ChatRequest) -> Generation:
    """Every chat dialect translates its request into a ChatRequest, and comes here."""
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    model, prompt = await render(call, body)
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    if model.tokenizer.turn_end and not body.ignore_eos:
        body.stop = [*body.stop, model.tokenizer.turn_end]
    alternatives = body.top_logprobs if body.logprobs else None
    return prepare(call, model, body, [prompt], param="messages", logprobs=alternatives)


async def chat_completions(call: Call) -> Response:
    body = call.parse(ChatRequest)
    generation = await start(call, body)

    def choice(delta: Delta, /, **content: Json) -> Json:
        logprobs = _logprobs(delta, generation.model.tokenizer.vocabulary) if body.logprobs else None
        return {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": delta.finish}

    def whole(answer: Delta) -> Json:
        return choice(answer, message={"role": "assistant", "content": answer.text, "refusal": None})

    def part(delta: Delta) -> Json:
        return choice(delta, delta={"content": delta.text} if delta.text else {})

    if not body.stream:
        return await plain_reply(generation, envelope("chat.completion", f"chatcmpl-{call.id}", generation), whole)
    head = envelope("chat.completion.chunk", f"chatcmpl-{call.id}", generation)
    roles = [choice(Delta(index), delta={"role": "assistant", "content": ""}) for index in range(body.n)]
    return streamed_reply(call, generation, head, body.stream_options, part, roles)


def _logprobs(delta: Delta, vocabulary: Vocabulary) -> Json:
    def entry(token: int, logprob: float) -> Json:
        piece = vocabulary.pieces[token]
        return {"token": piece.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(piece)}

    content = [
        entry(token.id, token.logprob[0]) | {"top_logprobs": [entry(*other) for other in token.logprob[1]]}
        for token in delta.tokens
        if token.logprob
    ]
    return {"content": content, "refusal": None}
