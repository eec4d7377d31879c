"""The fields that offer tools."""

from typing import Any, Literal

import orjson
from pydantic import Field, field_validator

from gateway.api.http import Body
from gateway.errors import ApiError
from gateway.text.grammar.rules import Rule
from gateway.text.turns.arguments import arguments_rule
from gateway.text.turns.forms import NAME_CHARACTERS

Json = dict[str, Any]

MAX_TOOLS = 256
MAX_TOOL_BYTES = 1 << 20  # of all tools together, as JSON


class Function(Body):
    name: str = Field(pattern=f"^[{NAME_CHARACTERS}]{{1,128}}$")
    description: str = ""
    parameters: Json = Field({})
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _an_object(cls, schema: Json) -> Json:
        if schema.get("type", "object") != "object":
            raise ValueError('a function takes named arguments, so its `type` must be "object"')
        return schema

    @property
    def _schema(self) -> Json:
        return self.parameters or {"type": "object", "properties": {}}

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self._schema}
        return {"type": "function", "function": function}

    async def rule(self, at: int) -> Rule:
        return await arguments_rule(self.name, self._schema, self.strict, f"tools[{at}].function.parameters")


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Tools(Body):
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True

    # Refused, unless they ask for nothing.
    functions: Any = None
    function_call: Any = None

    @field_validator("tools")
    @classmethod
    def _within_limits(cls, tools: list[Tool]) -> list[Tool]:
        names = [tool.function.name for tool in tools]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two tools are named {twice!r}; give each a name of its own")
        size = len(orjson.dumps([tool.function.for_template() for tool in tools]))
        if size > MAX_TOOL_BYTES:
            raise ValueError(f"the tools take {size} bytes, and the limit is {MAX_TOOL_BYTES}; send fewer")
        return tools

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _known_choice(cls, choice: Any) -> Any:
        _read_choice(choice)
        return choice

    @field_validator("functions", "function_call")
    @classmethod
    def _legacy(cls, value: Any) -> Any:
        if value not in ([], "none", "auto"):
            raise ValueError("this older form is not supported; use `tools` and `tool_choice`")
        return value

    def choice(self) -> tuple[str, list[int]]:
        """The mode (auto, none, required or function) and the places of the tools that may be called."""
        mode, names = _read_choice(self.tool_choice)
        places = {tool.function.name: at for at, tool in enumerate(self.tools)}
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
        case {"type": "function", "function": {"name": str(name)}}:
            return "function", [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            if len(tools) <= MAX_TOOLS and all(isinstance(tool, dict) and "function" in tool for tool in tools):
                return mode, [name for tool in tools for name in _read_choice(tool)[1] or ()]
    raise ValueError(
        'it must be "auto", "none", "required", {"type": "function", "function": {"name": "..."}}, '
        'or {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [...]}}'
    )
