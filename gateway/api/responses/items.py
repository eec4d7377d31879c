"""The items of a conversation, and the chat that they come to."""

from typing import Any, Literal, Self

import orjson
from pydantic import Field, field_validator, model_validator

from gateway.api.http import Body
from gateway.api.limits import MAX_ITEMS
from gateway.api.replies import Json
from gateway.api.translation import Transcript, require

_NEEDS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "item_reference": ("id",),
}


class Part(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(self, self.type, "refusal" if self.type == "refusal" else "text")
        return self


class Item(Body):
    type: Literal["message", "reasoning", "function_call", "function_call_output", "item_reference"] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: list[Part] | None = Field(None, max_length=MAX_ITEMS)
    summary: list[Part] | None = Field(None, max_length=MAX_ITEMS)
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: list[Part] | None = Field(None, max_length=MAX_ITEMS)

    @field_validator("content", "output", mode="before", json_schema_input_type=str | list[Part])
    @classmethod
    def _as_parts(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.model_fields_set == {"id"}:  # a reference may leave its type out
            self.type = "item_reference"
        require(self, self.type, *_NEEDS[self.type])
        return self

    def encode(self) -> bytes:
        """Only what a later prompt needs."""
        fields = {name: getattr(self, name) for name in ("type", "role", "call_id", "name", "arguments")}
        fields |= {"content": _text(self.content or self.summary), "output": _text(self.output)}
        return orjson.dumps({name: value for name, value in fields.items() if value is not None})


def as_messages(instructions: str | None, items: list[Item]) -> list[Json]:
    transcript = Transcript()
    if instructions:
        transcript.say("system", instructions)
    for item in items:
        if item.type == "reasoning":
            if text := _text(item.content or item.summary):
                transcript.think(text)
        elif item.type == "function_call":
            transcript.call(item.call_id or "", item.name or "", item.arguments or "")
        elif item.type == "function_call_output":
            transcript.answer(item.call_id or "", _text(item.output))
        else:
            transcript.say("system" if item.role == "developer" else str(item.role), _text(item.content))
    return transcript.messages


def _text(parts: list[Part] | None) -> str:
    return "\n".join(part.text or part.refusal or "" for part in parts or ())
