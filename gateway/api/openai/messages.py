"""The messages of a chat, and the form in which templates take them."""

import contextlib
from typing import Any, Literal

import orjson
from pydantic import Field, ValidationInfo, field_validator, model_validator

from gateway.api import left_out
from gateway.api.body import Body
from gateway.text import image_marks
from gateway.text.turns.custom import as_arguments


class FunctionCall(Body):
    name: str
    arguments: str = "{}"


class ToolCall(Body):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: FunctionCall

    @model_validator(mode="before")
    @classmethod
    def _as_function(cls, call: Any) -> Any:
        match call:
            case {"type": "custom", "custom": {"name": name, "input": str(text)}}:
                return call | {"function": {"name": name, "arguments": as_arguments(text)}}
            case {"type": "custom"}:
                raise ValueError('a custom call must have `custom`, like {"name": "...", "input": "..."}')
        return call

    def for_template(self) -> dict[str, Any]:
        arguments: Any = self.function.arguments or "{}"
        # What a model once wrote need not be valid, or shallow enough to be written again.
        with contextlib.suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
            orjson.dumps(parsed := orjson.loads(arguments))
            arguments = parsed  # templates expect an object, and would quote a string again
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = Field([])
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    audio: None = None
    function_call: FunctionCall | None = None  # the older form of one call, which the role "function" answers

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart | ImagePart] | None)
    @classmethod
    def _join_parts(cls, content: Any, info: ValidationInfo) -> Any:
        is_result = info.data.get("role") in ("tool", "function")
        return "\n".join(_part_text(part, is_result) for part in content) if isinstance(content, list) else content

    @field_validator("audio", mode="before")
    @classmethod
    def _no_audio(cls, value: Any) -> None:
        raise ValueError("only text and images are supported; leave it out")

    def for_template(self) -> dict[str, Any]:
        calls = self.tool_calls or ([ToolCall(function=self.function_call)] if self.function_call else [])
        message = {
            "role": {"developer": "system", "function": "tool"}.get(self.role, self.role),
            "content": self.content or self.refusal or "",
            "name": self.name,
            "tool_calls": [call.for_template() for call in calls] or None,
            "tool_call_id": "" if self.role == "function" else self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        return {key: value for key, value in message.items() if value is not None}


def _part_text(part: Any, is_result: bool) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "image_url":
        url = image["url"] if isinstance(image := part.get(kind), dict) and "url" in image else image
        if not isinstance(url, str):
            raise ValueError('an image must look like {"type": "image_url", "image_url": {"url": "..."}}')
        return image_marks.mark(url)
    if isinstance(kind, str) and kind not in ("text", "refusal"):
        if is_result and kind in ("input_audio", "file"):
            return left_out.UNSEEN_FILE
        raise left_out.unreadable(kind)
    if not isinstance(kind, str) or not isinstance(text := part.get(kind), str):
        raise ValueError('each part must look like {"type": "text", "text": "..."}')
    return text
