"""The body of POST /v1/responses."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from gateway.api.body import MAX_ITEMS, Body, refused
from gateway.api.openai.chat import Effort
from gateway.api.openai.tools import MAX_TOOLS
from gateway.api.replies import Json
from gateway.api.responses.items import ConversationItem, as_messages
from gateway.api.responses.tools import OfferedTool, ResponseTool, ResponseToolChoice, offered
from gateway.api.translation import TranslatedRequest

_NAMES = {
    r"messages\S*": "input",
    "max_tokens": "max_output_tokens",
    r"response_format(\.json_schema)?": "text.format",
    r"tool_choice\.function": "tool_choice",
    "reasoning_effort": "reasoning.effort",
}
Refused = Annotated[Any, refused("Baton does not support this", False, [])]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _no_stray_schema(self) -> Self:
        if self.json_schema is not None and self.type != "json_schema":
            raise ValueError('a `schema` needs the type "json_schema"')
        return self

    @property
    def details(self) -> Json:
        details = {
            "name": self.name,
            "description": self.description,
            "schema": self.json_schema,
            "strict": self.strict,
        }
        return {name: value for name, value in details.items() if value is not None and self.type == "json_schema"}


class Text(Body):
    format: TextFormat = TextFormat(type="text", schema=None)


class Reasoning(Body):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None  # any summary is the whole reasoning


class ResponseRequest(TranslatedRequest):
    input: list[ConversationItem] = Field([], max_length=MAX_ITEMS)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=1)
    ignore_eos: bool = False  # guidellm sends it, for answers of a known length
    tools: list[ResponseTool] = Field([])
    tool_choice: ResponseToolChoice = ResponseToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    thinking_token_budget: int | None = Field(None, ge=0)
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field([])
    top_logprobs: int = Field(0, ge=0, le=20)
    prompt_cache_key: str | None = None
    metadata: dict[str, str] = Field({})
    client_metadata: Any = None  # Codex's

    # Accepted, with no effect.
    user: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    stream_options: Any = None
    max_tool_calls: Any = None  # it counts built-in tools
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None

    background: Refused = None
    conversation: Refused = None
    prompt: Refused = None
    context_management: Refused = None
    moderation: Refused = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[ConversationItem])
    @classmethod
    def _as_items(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator(
        "tool_choice", mode="before", json_schema_input_type=Literal["auto", "none", "required"] | ResponseToolChoice
    )
    @classmethod
    def _as_object(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in ("auto", "none", "required"):
            raise ValueError('it must be "auto", "none", "required" or {"type": "function", "name": "..."}')
        return {"type": value} if isinstance(value, str) else value

    @field_validator("tools")
    @classmethod
    def _not_too_many(cls, tools: list[ResponseTool]) -> list[ResponseTool]:
        if sum(max(1, len(tool.tools)) for tool in tools if not tool.hosted) > MAX_TOOLS:
            raise ValueError(f"there can be at most {MAX_TOOLS}, those in namespaces included")
        return tools

    @cached_property
    def offers(self) -> list[OfferedTool]:
        return list(offered(self.tools))

    @property
    def names(self) -> dict[str, str]:
        """This dialect's names for the chat's fields."""
        return _NAMES | {rf"tools\[{at}\]\.(function|custom)": tool.path for at, tool in enumerate(self.offers)}

    def translate(self, items: list[ConversationItem]) -> Json:
        form = self.text.format
        return self.as_chat(
            messages=as_messages(self.instructions, items),
            max_tokens=self.max_output_tokens,
            ignore_eos=self.ignore_eos,
            tools=[tool.for_chat for tool in self.offers],
            tool_choice=self.tool_choice.for_chat(self.offers),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format={"type": form.type, "json_schema": form.details or None},
            reasoning_effort=self.reasoning.effort,
            thinking_token_budget=self.thinking_token_budget,
            logprobs=bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
            prompt_cache_key=self.prompt_cache_key,
        )
