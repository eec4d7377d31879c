"""OpenAI's chat messages, and their one plain form for chat templates."""

import contextlib
from typing import Any, Literal

import orjson
from pydantic import Field, field_validator

from gateway.api.http import Body


class FunctionCall(Body):
    name: str
    arguments: str = "{}"


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        arguments: Any = self.function.arguments or "{}"
        # What a model once wrote need not be valid, or shallow enough to be written again.
        with contextlib.suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
            orjson.dumps(parsed := orjson.loads(arguments))
            arguments = parsed  # templates expect an object, and would quote a string again
        return {"id": self.id, "type": self.type, "function": {"name": self.function.name, "arguments": arguments}}


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = Field([])
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    audio: None = None
    function_call: None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart] | None)
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_part_text, content)) if isinstance(content, list) else content

    @field_validator("audio", mode="before")
    @classmethod
    def _no_audio(cls, value: Any) -> None:
        raise ValueError("only text is supported; leave it out")

    @field_validator("function_call", mode="before")
    @classmethod
    def _legacy(cls, value: Any) -> None:
        raise ValueError("this older form is not supported; use `tool_calls`")

    def for_template(self) -> dict[str, Any]:
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content or self.refusal or "",
            "name": self.name,
            "tool_calls": [call.for_template() for call in self.tool_calls] or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        return {key: value for key, value in message.items() if value is not None}


def _part_text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind not in ("text", "refusal"):
        raise ValueError(f"a part of type {kind[:64]!r} is not supported; send text only")
    if not isinstance(kind, str) or not isinstance(text := part.get(kind), str):
        raise ValueError('each part must look like {"type": "text", "text": "..."}')
    return text
