"""POST /v1/chat/completions"""

from typing import Any, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from gateway.api.chat_messages import Message
from gateway.api.http import Call
from gateway.api.limits import MAX_ITEMS
from gateway.api.options import Options, prepare
from gateway.api.replies import Json, envelope, plain_reply, streamed_reply, token_logprobs
from gateway.api.structured import answer_rule
from gateway.api.tools import Tools
from gateway.errors import ApiError
from gateway.fleet.fleet import Model
from gateway.generation import Generation
from gateway.text.answer import CallDelta, Delta
from gateway.text.grammar.rules import compose
from gateway.text.turns.history import fit
from gateway.text.turns.layout import Layout, lark, thinking_after

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatRequest(Options, Tools):
    messages: list[Message] = Field(min_length=1, max_length=MAX_ITEMS)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    # Accepted, with no effect on the text.
    safety_identifier: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    verbosity: Any = None
    prediction: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None

    # Refused, unless they ask for nothing.
    modalities: Any = None
    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None

    @field_validator("modalities", "audio", "web_search_options", "moderation")
    @classmethod
    def _unsupported(cls, value: Any) -> Any:
        if value != ["text"]:
            raise ValueError("Baton only generates text, and does not support this; leave it out")
        return value

    @property
    def length_field(self) -> str:
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"


async def render(call: Call, body: ChatRequest) -> tuple[Model, list[int]]:
    """The model and the prompt that a chat comes to."""
    for index, message in enumerate(body.messages):
        if message.content is None and message.role != "assistant":
            raise ApiError(f"A {message.role} message needs `content`.", f"messages[{index}].content")
    if "tools" in body.chat_template_kwargs:
        raise ApiError("chat_template_kwargs may not set 'tools'; use `tools`.", "chat_template_kwargs")
    mode, _ = body.choice()
    model = await call.admit(body.model, ["generate"])
    tokenizer, style = model.tokenizer, model.tokenizer.style
    tools = [] if mode == "none" else [tool.function.for_template() for tool in body.tools]
    messages, arguments = fit(style, [message.for_template() for message in body.messages], tools)
    if body.reasoning_effort:
        arguments |= {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    arguments |= body.chat_template_kwargs
    prompt = await tokenizer.encode_chat(messages, arguments, model.max_context)
    return model, await tokenizer.without_thinking(prompt) if arguments.get("enable_thinking") is False else prompt


async def start(call: Call, body: ChatRequest) -> Generation:
    """Every chat dialect translates its request into a ChatRequest, and comes here."""
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    model, prompt = await render(call, body)
    layout, grammar = await _constrain(body, model, prompt)
    if model.tokenizer.turn_end and not body.ignore_eos and layout.text == "free":
        body.stop = [*body.stop, model.tokenizer.turn_end]
    logprobs = body.top_logprobs if body.logprobs else None
    return prepare(call, model, body, [prompt], param="messages", logprobs=logprobs, grammar=grammar, layout=layout)


async def _constrain(body: ChatRequest, model: Model, prompt: list[int]) -> tuple[Layout, str | None]:
    """What the answer may hold, and the grammar that keeps it so, if it needs one."""
    style, vocabulary = model.tokenizer.style, model.tokenizer.vocabulary
    mode, allowed = body.choice()
    answer = await answer_rule(body)
    only_calls = mode in ("required", "function")
    if only_calls:
        answer = None  # it had to be valid, but there is no text for it to shape
    layout = Layout(
        style,
        thinking_after(prompt, style, vocabulary, answer.prefix if answer else ""),
        text="none" if only_calls else "format" if answer else "free",
        tools=tuple(body.tools[at].function.name for at in allowed),
        parallel=body.parallel_tool_calls and mode != "function",
    )
    if not body.tools and answer is None:
        return layout, None
    rules = {f"tool_{number}": await body.tools[at].function.rule(at) for number, at in enumerate(allowed)}
    if answer:
        rules["format"] = answer
    return layout, await compose(lark(layout), rules, vocabulary, "tools" if body.tools else "response_format")


async def chat_completions(call: Call) -> Response:
    body = call.parse(ChatRequest)
    generation = await start(call, body)
    vocabulary = generation.model.tokenizer.vocabulary

    def choice(delta: Delta, /, **content: Json) -> Json:
        logprobs = {"content": token_logprobs(delta.tokens, vocabulary), "refusal": None} if body.logprobs else None
        return {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": delta.finish}

    def whole(answer: Delta) -> Json:
        message: Json = {"role": "assistant", "content": answer.text, "refusal": None} | _reasoning(answer)
        if answer.calls:
            message |= {"content": answer.text or None, "tool_calls": list(map(_call, answer.calls))}
        return choice(answer, message=message)

    def part(delta: Delta) -> Json:
        news: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            news |= _reasoning(delta)
        if delta.calls:
            news["tool_calls"] = [{"index": each.index} | _call(each) for each in delta.calls]
        return choice(delta, delta=news)

    if not body.stream:
        return await plain_reply(generation, envelope("chat.completion", f"chatcmpl-{call.id}", generation), whole)
    head = envelope("chat.completion.chunk", f"chatcmpl-{call.id}", generation)
    roles = [choice(Delta(index), delta={"role": "assistant", "content": ""}) for index in range(body.n)]
    return streamed_reply(call, generation, head, body.stream_options, part, roles)


def _reasoning(delta: Delta) -> Json:
    """Some clients read one name, and some the other."""
    return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning} if delta.reasoning else {}


def _call(call: CallDelta) -> Json:
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
