"""The tools of a message: the client's own, those that it defers, and server tools, which are left out."""

import re
from collections.abc import Collection
from typing import Any, Literal, Self

import orjson
from pydantic import field_validator, model_validator

from gateway.api import left_out
from gateway.api.body import Body
from gateway.api.replies import Json
from gateway.api.translation import require
from gateway.errors import ApiError

_SERVER_TOOL = re.compile(r"(web_search|web_fetch|code_execution|advisor|tool_search_tool)_\w+|mcp_toolset")


class MessagesTool(Body):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False

    @field_validator("type")
    @classmethod
    def _known(cls, kind: str) -> str:
        if kind != "custom" and not _SERVER_TOOL.fullmatch(kind):
            raise ValueError("only Anthropic's models know this tool's schema; declare it with an `input_schema`")
        return kind

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(self, self.type, *(["name", "input_schema"] if self.type == "custom" else []))
        return self

    @property
    def function(self) -> Json:
        return {"name": self.name, "description": self.description, "parameters": self.input_schema}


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


class Toolset:
    """The tools that the model can call at this point of a conversation.

    A deferred tool is defined where a `tool_reference` names it. Added to the list at the top of the prompt, it would
    cost the whole cached prefix.
    """

    def __init__(
        self, tools: list[MessagesTool], choice: MessagesToolChoice, referred: Collection[str], called: Collection[str]
    ) -> None:
        own = {at: tool for at, tool in enumerate(tools) if tool.type == "custom"}
        for tool in tools:
            if tool.type != "custom":
                if choice.type == "tool" and choice.name == tool.name:
                    message = "`tool_choice` forces a server tool, and Baton runs none. Choose one of the client's own."
                    raise ApiError(message, "tool_choice")
                left_out.hosted_tool(tool.type)
        # With no search of the client's own, nothing would ever bring a deferred tool in.
        can_search = any(not tool.defer_loading for tool in own.values()) and not any(
            tool.type.startswith("tool_search") for tool in tools
        )
        deferred = {tool.name or "" for tool in own.values() if tool.defer_loading and can_search}
        self.inline = frozenset(deferred.intersection(referred))
        hidden = deferred.difference(referred, called, [choice.name])
        self.offered = {at: tool for at, tool in own.items() if tool.name not in hidden}  # by place in the request
        self._by_name = {tool.name: tool for tool in self.offered.values()}
        self._undefined = set(self.inline)

    def for_chat(self) -> list[Json]:
        return [
            {"type": "function", "function": tool.function | {"strict": tool.strict}} for tool in self.offered.values()
        ]

    def reference(self, name: str) -> str:
        """What the model reads for the next `tool_reference` of the conversation."""
        if name in self._undefined:
            self._undefined.remove(name)
            return f"You can now call this tool: {orjson.dumps(self._by_name[name].function).decode()}"
        return f"You can call the tool {name}." if name in self._by_name else f"The tool {name} is not available."
