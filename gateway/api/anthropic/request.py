"""The body of POST /v1/messages, and the chat that it comes to."""

from typing import Any, Literal, Self

import orjson
from pydantic import Field, field_validator, model_validator

from gateway.api.chat_messages import TextPart
from gateway.api.http import Body
from gateway.api.limits import MAX_ITEMS
from gateway.api.replies import Json
from gateway.api.translation import Transcript, Translated, require

NAMES = {
    r"messages\S*": "messages",
    "stop": "stop_sequences",
    r"response_format(\.json_schema)?": "output_config.format",
    r"(tools\[\d+\])\.function\.parameters": r"\1.input_schema",
    r"(tools\[\d+\]|tool_choice)\.function": r"\1",
    "reasoning_effort": "output_config.effort",
}
_NEEDS = {
    "text": ("text",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
}
_ROLE_OF = {"thinking": "assistant", "redacted_thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


def _as_blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class ContentBlock(Body):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: list[TextPart] = Field([], max_length=MAX_ITEMS)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"  # "running" needs a tool that only Anthropic has

    _content = field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])(_as_blocks)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(self, self.type, *_NEEDS[self.type])
        return self


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: list[ContentBlock] = Field(max_length=MAX_ITEMS)

    _content = field_validator("content", mode="before", json_schema_input_type=str | list[ContentBlock])(_as_blocks)

    @model_validator(mode="after")
    def _blocks_fit(self) -> Self:
        for block in self.content:
            if (role := _ROLE_OF.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message whose role is {role}")
        return self

    def add_to(self, transcript: Transcript) -> None:
        if not self.content:
            transcript.say(self.role, "")
        for block in self.content:
            if block.type == "text":
                transcript.say(self.role, block.text or "")
            elif block.type == "thinking":
                transcript.think(block.thinking or "")
            elif block.type == "tool_use":
                transcript.call(block.id or "", block.name or "", orjson.dumps(block.input).decode())
            elif block.type == "tool_result":
                text = "\n".join(each.text for each in block.content)
                failed = block.is_error or block.status == "failed"
                transcript.answer(block.tool_use_id or "", f"Error: {text}" if failed else text)


class MessagesTool(Body):
    type: Literal["custom"] = "custom"  # the others run at Anthropic, or have schemas that only its models know
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    def for_chat(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(self, self.type, *(["name"] if self.type == "tool" else []))
        return self

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")

    def for_chat(self) -> Json:
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.json_schema, "strict": True}}


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountRequest(Translated):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_ITEMS)
    system: list[TextPart] = Field([], max_length=MAX_ITEMS)
    tools: list[MessagesTool] = Field([])
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`

    # Accepted, with no effect.
    cache_control: Any = None
    context_management: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    metadata: Any = None
    service_tier: Any = None
    speed: Any = None

    # Refused, unless they ask for nothing.
    container: Any = None
    mcp_servers: Any = None

    _system = field_validator("system", mode="before", json_schema_input_type=str | list[TextPart])(_as_blocks)

    @field_validator("container", "mcp_servers")
    @classmethod
    def _unsupported(cls, value: Any) -> Any:
        if value != []:
            raise ValueError("Baton runs no tools itself; leave it out")
        return value

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def translate(self, **fields: Any) -> Json:
        transcript = Transcript()
        for block in self.system:
            if block.text:
                transcript.say("system", block.text)
        for turn in self.messages:
            turn.add_to(transcript)
        form = self.output_config.format or self.output_format
        return self.as_chat(
            messages=transcript.messages,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=form and form.for_chat(),
            reasoning_effort=self.output_config.effort,
            chat_template_kwargs={"enable_thinking": self.thinks} | self.chat_template_kwargs,
            **fields,
        )


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)
    stop_sequences: list[str] = Field([])
    stream: bool = False
