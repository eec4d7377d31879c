"""The items of a conversation, and the chat that they come to."""

import re
from typing import Any, Literal, Self

import orjson
from pydantic import Field, field_validator, model_validator

from gateway.api import left_out
from gateway.api.body import MAX_ITEMS, Body
from gateway.api.replies import Json
from gateway.api.responses.tools import qualified
from gateway.api.translation import Transcript, require
from gateway.text import image_marks
from gateway.text.turns.custom import as_arguments

_NEEDS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "item_reference": ("id",),
    "compaction": (),
    "hosted_call": (),
}
_HOSTED_ITEM = re.compile(
    r"(web_search|file_search|tool_search|code_interpreter|image_generation)_call|tool_search_output|mcp_\w+"
)
_MEDIA = ("input_file", "input_audio")
# OpenAI encrypts a compaction. To refuse one would end a conversation that was begun there.
_COMPACTED = "[An earlier part of this conversation was summarised by another server, and can't be shown to you.]"


class ItemPart(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal", "input_image"]
    text: str | None = None
    image_url: str | None = None
    refusal: str | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _no_media(cls, kind: Any) -> Any:
        if kind in _MEDIA:
            raise left_out.unreadable(kind)
        return kind

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(self, self.type, {"refusal": "refusal", "input_image": "image_url"}.get(self.type, "text"))
        if self.type == "input_image":
            self.text = image_marks.mark(self.image_url or "")
        return self


class ConversationItem(Body):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "item_reference",
        "compaction",
        "hosted_call",
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: list[ItemPart] | None = Field(None, max_length=MAX_ITEMS)
    summary: list[ItemPart] | None = Field(None, max_length=MAX_ITEMS)
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: list[ItemPart] | None = Field(None, max_length=MAX_ITEMS)

    @model_validator(mode="before")
    @classmethod
    def _without_hosted_tools(cls, item: Any) -> Any:
        return left_out.hosted_record(item, _HOSTED_ITEM, "hosted_call")

    @field_validator("output", mode="before", json_schema_input_type=str | list[ItemPart])
    @classmethod
    def _with_notes_for_media(cls, parts: Any) -> Any:
        def readable(part: Any) -> Any:
            kind = part.get("type") if isinstance(part, dict) else None
            is_media = kind in _MEDIA or (kind == "input_image" and not part.get("image_url"))  # but a `file_id`
            return {"type": "text", "text": left_out.UNSEEN_FILE} if is_media else part

        return list(map(readable, parts)) if isinstance(parts, list) else parts

    @field_validator("content", "output", mode="before", json_schema_input_type=str | list[ItemPart])
    @classmethod
    def _as_parts(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.model_fields_set == {"id"}:  # a reference may leave its type out
            self.type = "item_reference"
        require(self, self.type, *_NEEDS[self.type])
        if self.type == "reasoning" and image_marks.sources(_text(self.content or self.summary)):
            raise ValueError("reasoning can't hold an image; leave it out")
        return self

    def encode(self) -> bytes:
        """The item as it is stored: only what a later prompt needs."""
        fields = {
            name: getattr(self, name) for name in ("type", "role", "call_id", "name", "namespace", "arguments", "input")
        }
        fields |= {"content": _text(self.content or self.summary), "output": _text(self.output)}
        return orjson.dumps({name: value for name, value in fields.items() if value is not None})


def as_messages(instructions: str | None, items: list[ConversationItem]) -> list[Json]:
    transcript = Transcript()
    if instructions:
        transcript.say("system", instructions)
    for item in items:
        if item.type == "reasoning":
            if text := _text(item.content or item.summary):
                transcript.think(text)
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else as_arguments(item.input or "")
            transcript.call(item.call_id or "", qualified(item.namespace, item.name or ""), arguments or "")
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            transcript.answer(item.call_id or "", _text(item.output))
        elif item.type == "compaction":
            transcript.say("user", _COMPACTED)
        elif item.type == "message":
            if item.role == "user":  # apart, so that `truncation` can drop one; they are joined if the template must
                transcript.begin("user")
            transcript.say("system" if item.role == "developer" else str(item.role), _text(item.content))
    return transcript.messages


def _text(parts: list[ItemPart] | None) -> str:
    return "\n".join(part.text or part.refusal or "" for part in parts or ())
