"""The messages of a request and their blocks, and the chat that they come to."""

import re
from typing import Any, Literal, Self

import orjson
from pydantic import Field, field_validator, model_validator

from gateway.api import left_out
from gateway.api.anthropic.tools import Toolset
from gateway.api.body import MAX_ITEMS, Body
from gateway.api.openai.messages import TextPart
from gateway.api.translation import Transcript, require
from gateway.text import image_marks

_NEEDS = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "search_result": ("source",),
    "tool_reference": ("tool_name",),
    "thinking": ("thinking",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
}
_ROLE_OF = {"thinking": "assistant", "redacted_thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}
_SERVER_BLOCK = re.compile(r"(server|mcp)_tool_use|\w+_tool_result")


def as_blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Source(Body):
    type: str
    data: str | None = None
    url: str | None = None
    content: list[TextPart] = Field([], max_length=MAX_ITEMS)

    _content = field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])(as_blocks)


class _Readable(Body):
    """The fields of the blocks that both a message and a tool's result may hold."""

    type: str
    text: str | None = None
    title: str | None = None
    context: str | None = None
    source: Source | str | None = None  # a document's, or a search result's address
    tool_name: str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(self, self.type, *_NEEDS.get(self.type, ()))
        return self

    @property
    def is_file(self) -> bool:
        """Whether it is a PDF, say, or something in Anthropic's own store."""
        kind = self.source.type if isinstance(self.source, Source) else None
        if self.type == "image":
            return kind not in ("base64", "url")
        return self.type == "document" and kind not in (None, "text", "content")

    def _read(self, inner: list[str], tools: Toolset) -> str:
        if self.is_file:
            return left_out.UNSEEN_FILE
        if self.type == "image" and isinstance(source := self.source, Source):
            return image_marks.mark(source.url or "" if source.type == "url" else f"data:;base64,{source.data or ''}")
        if self.type == "tool_reference":
            return tools.reference(self.tool_name or "")
        source = self.source
        texts = [source.data, *(part.text for part in source.content)] if isinstance(source, Source) else [source]
        return "\n".join(filter(None, [self.text, self.title, self.context, *texts, *inner]))


class ResultBlock(_Readable):
    type: Literal["text", "image", "document", "search_result", "tool_reference"]
    content: list[TextPart] = Field([], max_length=MAX_ITEMS)

    def read(self, tools: Toolset) -> str:
        return self._read([part.text for part in self.content], tools)


class ContentBlock(_Readable):
    type: Literal[
        "text",
        "image",
        "document",
        "search_result",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "server_tool_use",
    ]
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: list[ResultBlock] = Field([], max_length=MAX_ITEMS)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"  # "running" needs a tool that only Anthropic has

    _content = field_validator("content", mode="before", json_schema_input_type=str | list[ResultBlock])(as_blocks)

    @model_validator(mode="before")
    @classmethod
    def _without_server_tools(cls, block: Any) -> Any:
        return left_out.hosted_record(block, _SERVER_BLOCK, "server_tool_use")

    @model_validator(mode="after")
    def _no_file(self) -> Self:
        if self.is_file:
            kinds = "base64 or url" if self.type == "image" else "text or content"
            raise ValueError(f"Baton reads only text and images, so this `source` must be of type {kinds}")
        return self

    def add_to(self, transcript: Transcript, role: str, tools: Toolset) -> None:
        inner = [each.read(tools) for each in self.content]
        if self.type == "thinking":
            transcript.think(self.thinking or "")
        elif self.type == "tool_use":
            transcript.call(self.id or "", self.name or "", orjson.dumps(self.input).decode())
        elif self.type == "tool_result":
            failed = self.is_error or self.status == "failed"
            transcript.answer(self.tool_use_id or "", ("Error: " if failed else "") + "\n".join(inner))
        elif self.type in ("text", "image", "document", "search_result"):
            transcript.say(role, self._read(inner, tools))


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: list[ContentBlock] = Field(max_length=MAX_ITEMS)

    _content = field_validator("content", mode="before", json_schema_input_type=str | list[ContentBlock])(as_blocks)

    @model_validator(mode="after")
    def _blocks_fit(self) -> Self:
        for block in self.content:
            if (role := _ROLE_OF.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message whose role is {role}")
        return self

    def add_to(self, transcript: Transcript, tools: Toolset) -> None:
        if not self.content:
            transcript.say(self.role, "")
        for block in self.content:
            block.add_to(transcript, self.role, tools)
