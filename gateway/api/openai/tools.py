"""The tools of a chat, and the choice among them."""

from functools import cached_property
from typing import Any, Literal, Self

import orjson
from pydantic import Field, field_validator, model_validator

from gateway.api.body import Body
from gateway.api.replies import Json
from gateway.errors import ApiError
from gateway.requests.params import ToolSpec
from gateway.text.turns import custom
from gateway.text.turns.arguments import without_nulls
from gateway.text.turns.forms import NAME_CHARACTERS

MAX_TOOLS = 256
MAX_TOOL_BYTES = 1 << 20  # of all tools together, as JSON

_NAME = f"^[{NAME_CHARACTERS}]{{1,128}}$"


class Function(Body):
    name: str = Field(pattern=_NAME)
    description: str = ""
    parameters: Json = Field({})
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _an_object(cls, schema: Json) -> Json:
        if schema.get("type") not in ("object", None):
            raise ValueError('a function takes named arguments, so its `type` must be "object"')
        return schema

    @cached_property
    def spec(self) -> ToolSpec:
        schema = self.parameters if self.strict else without_nulls(self.parameters)
        return ToolSpec(self.name, self.description, schema or {"type": "object", "properties": {}}, self.strict)


class InputGrammar(Body):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomFormat(Body):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.type == "grammar") != (self.grammar is not None):
            raise ValueError('`grammar` and the type "grammar" go together')
        return self


class CustomTool(Body):
    name: str = Field(pattern=_NAME)
    description: str = ""
    format: CustomFormat = CustomFormat(type="text")

    @cached_property
    def spec(self) -> ToolSpec:
        if (grammar := self.format.grammar) is None:
            return ToolSpec(self.name, self.description, custom.PARAMETERS, strict=True, custom=True)
        kind = "Lark grammar" if grammar.syntax == "lark" else "regex"
        description = f"{self.description}\n\n`input` must match this {kind}:\n{grammar.definition}".lstrip()
        source = grammar.syntax, grammar.definition
        return ToolSpec(self.name, description, custom.PARAMETERS, strict=True, custom=True, grammar=source)


class Tool(Body):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"the type {self.type!r} needs `{self.type}`")
        return self

    @property
    def spec(self) -> ToolSpec:
        tool: Function | CustomTool = getattr(self, self.type)
        return tool.spec


class Tools(Body):
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True

    # The older form, whose answer has one call at most.
    functions: list[Function] = Field([], max_length=MAX_TOOLS)
    function_call: Literal["auto", "none"] | Json | None = None

    @field_validator("tools", "functions")
    @classmethod
    def _within_limits(cls, tools: list[Tool | Function]) -> list[Tool | Function]:
        specs = [tool.spec for tool in tools]  # built here, once: a large body is checked in a thread
        names = [spec.name for spec in specs]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two tools are named {twice!r}; give each a name of its own")
        size = len(orjson.dumps([spec.for_template() for spec in specs]))
        if size > MAX_TOOL_BYTES:
            raise ValueError(f"the tools take {size} bytes, and the limit is {MAX_TOOL_BYTES}; send fewer")
        return tools

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _known_choice(cls, choice: Any) -> Any:
        _read_choice(choice)
        return choice

    @field_validator("function_call", mode="before")
    @classmethod
    def _known_call(cls, call: Any) -> Any:
        if call not in ("auto", "none") and not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            raise ValueError('it must be "auto", "none" or {"name": "..."}')
        return call

    @property
    def specs(self) -> list[ToolSpec]:
        return [tool.spec for tool in self.tools] + [function.spec for function in self.functions]

    def choice(self) -> tuple[str, list[int]]:
        """The mode (auto, none, required or function) and the places of the tools that may be called."""
        if self.tools and self.functions:
            raise ApiError("`functions` is the older form of `tools`. Send only one of them.", "functions")
        mode, names = _read_choice(self.tool_choice)
        if isinstance(call := self.function_call, dict):
            if call["name"] not in [function.name for function in self.functions]:
                message = f"`function_call` names {call['name'][:128]!r}, which is not in `functions`."
                raise ApiError(message, "function_call")
            mode, names = "function", [call["name"]]
        elif self.functions and call == "none":
            mode = "none"
        places = {spec.name: at for at, spec in enumerate(self.specs)}
        if missing := [name for name in names or () if name not in places]:
            raise ApiError(f"`tool_choice` names {missing[0][:128]!r}, which is not in `tools`.", "tool_choice")
        allowed = [] if mode == "none" else [at for name, at in places.items() if names is None or name in names]
        if mode == "required" and not allowed:
            raise ApiError("`tool_choice` requires a call, but there is no tool to call. Send `tools`.", "tool_choice")
        return mode, allowed


def _read_choice(choice: Any) -> tuple[str, list[str] | None]:
    match choice:
        case "auto" | "none" | "required":
            return choice, None
        case {"type": "function", "function": {"name": str(name)}} | {"type": "custom", "custom": {"name": str(name)}}:
            return "function", [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            if len(tools) <= MAX_TOOLS and all(
                isinstance(tool, dict) and tool.get("type") in ("function", "custom") for tool in tools
            ):
                return mode, [name for tool in tools for name in _read_choice(tool)[1] or ()]
    raise ValueError(
        'it must be "auto", "none", "required", {"type": "function", "function": {"name": "..."}}, '
        'or {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [...]}}'
    )
