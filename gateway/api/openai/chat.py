"""POST /v1/chat/completions: its request and its reply."""

from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.body import MAX_ITEMS, refused
from gateway.api.openai.messages import Message
from gateway.api.openai.options import GenerationOptions
from gateway.api.openai.tools import Tools
from gateway.api.replies import ChoicesReply, Json, token_logprobs
from gateway.errors import ApiError
from gateway.requests.generate import Generation
from gateway.requests.params import ChatPrompt
from gateway.requests.prepare import prepare_chat
from gateway.requests.services import Services
from gateway.text.answer import CallDelta, Delta

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Refused = Annotated[Any, refused("Baton only generates text, and does not support this", ["text"])]


class ChatRequest(GenerationOptions, Tools):
    messages: list[Message] = Field(min_length=1, max_length=MAX_ITEMS)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # vLLM's clients turn it off to continue a message

    # Accepted, with no effect on the text.
    safety_identifier: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    verbosity: Any = None
    prediction: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None

    modalities: Refused = None
    audio: Refused = None
    web_search_options: Refused = None
    moderation: Refused = None

    @property
    def length_field(self) -> str:
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"

    def prompt(self) -> ChatPrompt:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role not in ("assistant", "function"):
                raise ApiError(f"A {message.role} message needs `content`.", f"messages[{index}].content")
        for name in ("tools", "continue_final_message"):
            if name in self.chat_template_kwargs:
                raise ApiError(f"chat_template_kwargs may not set {name!r}; use `{name}`.", "chat_template_kwargs")
        messages = [message.for_template() for message in self.messages]
        continues = self._continues(messages[-1])
        if self.continue_final_message and not continues:
            messages.pop()  # an empty beginning is none
        mode, allowed = self.choice()
        constraint = self.constraint()
        effort = self.reasoning_effort
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return ChatPrompt(
            model=self.model,
            messages=messages,
            continues=continues,
            tools=self.specs,
            tool_mode=mode,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls and not self.functions,
            answer_schema=constraint.source if constraint and constraint.kind == "json" else None,
            thinking_budget=self.thinking_token_budget,
            template_kwargs=thinking | self.chat_template_kwargs,
        )

    def _continues(self, last: Json) -> bool:
        if not self.continue_final_message:
            if not self.add_generation_prompt:
                message = "`add_generation_prompt` can be false only with `continue_final_message`. Leave it out."
                raise ApiError(message, "add_generation_prompt")
            return False
        if last["role"] != "assistant" or "tool_calls" in last or not (last["content"] or self.messages[1:]):
            message = "Only the assistant's text can be continued. End with that, or answer its calls with results."
            raise ApiError(message, "continue_final_message")
        return bool(last["content"])


async def start(services: Services, caller: Caller, body: ChatRequest, prompt: ChatPrompt | None = None) -> Generation:
    """A chat's generation. Every other chat dialect translates its request into a ChatRequest, and comes here.

    One that asks for more than a ChatRequest can say brings its own `prompt`.
    """
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None
    return await prepare_chat(services, caller, prompt or body.prompt(), body.params(logprobs))


async def chat_completions(services: Services, caller: Caller, body: ChatRequest) -> Response:
    return await ChatReply(await start(services, caller, body), body).respond(body.stream)


class ChatReply(ChoicesReply):
    def __init__(self, generation: Generation, body: ChatRequest) -> None:
        kind, usage = "chat.completion.chunk" if body.stream else "chat.completion", body.stream_options
        super().__init__(generation, kind, "chatcmpl", usage.include_usage, usage.continuous_usage_stats)
        self._logprobs = body.logprobs
        self._legacy = bool(body.functions)

    def whole(self, answer: Delta) -> Json:
        message: Json = {"role": "assistant", "content": answer.text, "refusal": None} | _reasoning(answer)
        if answer.calls:
            message |= {"content": answer.text or None, **self._calls(answer, streamed=False)}
        return self._choice(answer, message=message)

    def opening(self) -> bytes:
        role = {"role": "assistant", "content": ""}
        return self.chunks(self._choice(Delta(answer.index), delta=role) for answer in self.generation.answers)

    def part(self, delta: Delta) -> Json:
        news: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            news |= _reasoning(delta)
        if delta.calls:
            news |= self._calls(delta, streamed=True)
        return self._choice(delta, delta=news)

    def _calls(self, delta: Delta, streamed: bool) -> Json:
        if self._legacy:
            return {"function_call": _call(delta.calls[0])["function"]}
        return {"tool_calls": [({"index": each.index} if streamed else {}) | _call(each) for each in delta.calls]}

    def _choice(self, delta: Delta, /, **content: Json) -> Json:
        vocabulary = self.generation.model.tokenizer.vocabulary
        logprobs = {"content": token_logprobs(delta.tokens, vocabulary), "refusal": None} if self._logprobs else None
        finish = "function_call" if self._legacy and delta.finish == "tool_calls" else delta.finish
        return {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": finish}


def _reasoning(delta: Delta) -> Json:
    """The reasoning under both its names, since some clients read one and some the other."""
    return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning} if delta.reasoning else {}


def _call(call: CallDelta) -> Json:
    kind, field = ("custom", "input") if call.custom else ("function", "arguments")
    if call.id is None:
        return {kind: {field: call.arguments}}
    return {"id": call.id, "type": kind, kind: {"name": call.name, field: call.arguments}}
