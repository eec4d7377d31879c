"""The body of POST /v1/responses."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from gateway.api.chat import Effort
from gateway.api.http import Body
from gateway.api.limits import MAX_ITEMS
from gateway.api.replies import Json
from gateway.api.responses.items import Item, as_messages
from gateway.api.translation import Translated, require

NAMES = {
    r"messages\S*": "input",
    "max_tokens": "max_output_tokens",
    r"response_format(\.json_schema)?": "text.format",
    r"(tools\[\d+\]|tool_choice)\.function": r"\1",
    "reasoning_effort": "reasoning.effort",
}


class ResponseTool(Body):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def function(self) -> Json:
        return {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
            "strict": self.strict,
        }


class AllowedTool(Body):
    type: Literal["function"]
    name: str


class ResponseToolChoice(Body):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[AllowedTool] | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(self, self.type, *{"function": ["name"], "allowed_tools": ["tools"]}.get(self.type, []))
        return self

    def echo(self) -> str | Json:
        if self.type == "allowed_tools":
            tools = [{"type": "function", "name": tool.name} for tool in self.tools or ()]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        return {"type": self.type, "name": self.name} if self.type == "function" else self.type

    def for_chat(self) -> str | Json:
        if self.type == "allowed_tools":
            tools = [{"type": "function", "function": {"name": tool.name}} for tool in self.tools or ()]
            return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}
        return {"type": self.type, "function": {"name": self.name}} if self.type == "function" else self.type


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


class ResponseRequest(Translated):
    input: list[Item] = Field([], max_length=MAX_ITEMS)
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
    include: list[str] = Field([])
    top_logprobs: int = Field(0, ge=0, le=20)
    prompt_cache_key: str | None = None
    metadata: dict[str, str] = Field({})

    # Accepted, with no effect.
    user: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    stream_options: Any = None
    max_tool_calls: Any = None  # it counts built-in tools
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None

    # Refused, unless they ask for nothing.
    background: Any = None
    truncation: Any = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    moderation: Any = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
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

    @field_validator("background", "truncation", "conversation", "prompt", "context_management", "moderation")
    @classmethod
    def _unsupported(cls, value: Any) -> Any:
        if value not in (False, "disabled", []):
            raise ValueError("Baton does not support this; leave it out")
        return value

    def translate(self, items: list[Item]) -> Json:
        form = self.text.format
        return self.as_chat(
            messages=as_messages(self.instructions, items),
            max_tokens=self.max_output_tokens,
            ignore_eos=self.ignore_eos,
            tools=[{"type": "function", "function": tool.function} for tool in self.tools],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format={"type": form.type, "json_schema": form.details or None},
            reasoning_effort=self.reasoning.effort,
            logprobs=bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
            prompt_cache_key=self.prompt_cache_key,
        )
