"""The tools of a response: functions, custom tools, namespaces of both, and hosted tools, which are left out."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from gateway.api import left_out
from gateway.api.body import Body
from gateway.api.openai.tools import MAX_TOOLS
from gateway.api.replies import Json
from gateway.api.translation import require

_HOSTED = re.compile(r"web_search\w*|file_search|tool_search|code_interpreter|image_generation|mcp")


def qualified(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool. Templates have no namespaces."""
    return f"{namespace}.{name}" if namespace else name


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(self, self.type, *(["syntax", "definition"] if self.type == "grammar" else []))
        return self

    def for_chat(self) -> Json:
        grammar = {"syntax": self.syntax, "definition": self.definition}
        return {"type": self.type, "grammar": grammar if self.type == "grammar" else None}


class NamespacedTool(Body):
    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None


class ResponseTool(Body):
    type: str
    name: str | None = Field(None, max_length=128)  # a namespace's is repeated for each of its tools
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: list[NamespacedTool] = Field([])

    @field_validator("type")
    @classmethod
    def _known(cls, kind: str) -> str:
        if kind not in ("function", "custom", "namespace") and not _HOSTED.fullmatch(kind):
            raise ValueError("only OpenAI's models know such a tool; declare it as a `function` or `custom` one")
        return kind

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(self, self.type, *([] if self.hosted else ["name"]))
        return self

    @property
    def hosted(self) -> bool:
        return bool(_HOSTED.fullmatch(self.type))

    def echo(self) -> Json:
        always = dict.fromkeys(("description", "parameters", "strict") if self.type == "function" else ())
        return always | self.model_dump(exclude_unset=True)


class OfferedTool(NamedTuple):
    """A tool that the model can call."""

    path: str  # where the request has it
    namespace: str | None
    name: str
    for_chat: Json


def offered(tools: list[ResponseTool]) -> Iterator[OfferedTool]:
    for at, tool in enumerate(tools):
        if tool.hosted:
            left_out.hosted_tool(tool.type)
        elif tool.type == "namespace":
            for place, member in enumerate(tool.tools):
                # The namespace's own description can be long, so only its first tool carries it.
                yield _offer(f"tools[{at}].tools[{place}]", member, tool.name, None if place else tool.description)
        else:
            yield _offer(f"tools[{at}]", tool, None, None)


def _offer(path: str, tool: ResponseTool | NamespacedTool, namespace: str | None, preface: str | None) -> OfferedTool:
    name = tool.name or ""
    fields: Json = {
        "name": qualified(namespace, name),
        "description": "\n\n".join(filter(None, [preface, tool.description])),
    }
    if tool.type == "custom":
        fields["format"] = tool.format and tool.format.for_chat()
    else:
        fields |= {"parameters": tool.parameters, "strict": tool.strict}
    return OfferedTool(path, namespace, name, {"type": tool.type, tool.type: fields})


class AllowedTool(Body):
    type: str
    name: str | None = None
    namespace: str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type in ("function", "custom", "namespace"):
            require(self, self.type, "name")
        elif not _HOSTED.fullmatch(self.type):
            raise ValueError('its `type` must be "function", "custom" or "namespace"')
        return self

    def names(self, tools: list[OfferedTool]) -> list[str]:
        """The model's names for the tools that this stands for."""
        if self.type == "namespace":
            return [qualified(tool.namespace, tool.name) for tool in tools if tool.namespace == self.name]
        return [] if _HOSTED.fullmatch(self.type) else [qualified(self.namespace, self.name or "")]


class ResponseToolChoice(Body):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[AllowedTool] | None = Field(default=None, max_length=MAX_TOOLS)

    @field_validator("type", mode="before")
    @classmethod
    def _not_hosted(cls, kind: Any) -> Any:
        if isinstance(kind, str) and _HOSTED.fullmatch(kind):
            raise ValueError('Baton runs no hosted tools, so it can\'t force one; choose a function, or "auto"')
        return kind

    @model_validator(mode="after")
    def _complete(self) -> Self:
        needs = {"function": ["name"], "custom": ["name"], "allowed_tools": ["tools"]}
        require(self, self.type, *needs.get(self.type, []))
        return self

    def echo(self) -> str | Json:
        if self.type in ("auto", "none", "required"):
            return self.type
        return self.model_dump(exclude_unset=True) | ({"mode": self.mode} if self.type == "allowed_tools" else {})

    def for_chat(self, offers: list[OfferedTool]) -> str | Json:
        def function(name: str) -> Json:
            return {"type": "function", "function": {"name": name}}

        if self.type == "allowed_tools":
            tools = [function(name) for tool in self.tools or () for name in tool.names(offers)]
            return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}
        is_named = self.type in ("function", "custom")
        return function(qualified(self.namespace, self.name or "")) if is_named else self.type
