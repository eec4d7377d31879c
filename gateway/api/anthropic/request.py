"""The body of POST /v1/messages, and the chat that it comes to."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from gateway.api.anthropic.content import Turn, as_blocks
from gateway.api.anthropic.tools import MessagesTool, MessagesToolChoice, Toolset
from gateway.api.body import MAX_ITEMS, Body, refused
from gateway.api.openai.messages import TextPart
from gateway.api.openai.tools import MAX_TOOLS
from gateway.api.replies import Json
from gateway.api.translation import Transcript, TranslatedRequest

_NAMES = {
    r"messages\S*": "messages",
    "stop": "stop_sequences",
    r"response_format(\.json_schema)?": "output_config.format",
    r"tool_choice\.function": "tool_choice",
    "continue_final_message": "messages",
    "reasoning_effort": "output_config.effort",
}
# Claude Code's first system block. It differs between conversations, and would keep them from sharing a prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
Refused = Annotated[Any, refused("Baton runs no tools itself", [])]


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str = "summarized"  # any but "omitted" shows all of it
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")

    def for_chat(self) -> Json:
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.json_schema, "strict": True}}


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountRequest(TranslatedRequest):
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

    container: Refused = None
    mcp_servers: Refused = None

    _system = field_validator("system", mode="before", json_schema_input_type=str | list[TextPart])(as_blocks)

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    @cached_property
    def toolset(self) -> Toolset:
        blocks = [block for turn in self.messages for block in turn.content]
        referred = {inner.tool_name for block in blocks for inner in block.content if inner.tool_name}
        return Toolset(self.tools, self.tool_choice, referred, {block.name for block in blocks if block.name})

    @property
    def names(self) -> dict[str, str]:
        """This dialect's names for the chat's fields."""
        names = dict(_NAMES)
        for place, at in zip(range(MAX_TOOLS), self.toolset.offered, strict=False):  # more are refused
            names[rf"tools\[{place}\]\.function\.parameters"] = f"tools[{at}].input_schema"
            names[rf"tools\[{place}\]\.function"] = f"tools[{at}]"
        return names

    def translate(self, **fields: Any) -> Json:
        transcript = Transcript()
        for block in self.system:
            if text := _BILLING_HEADER.sub("", block.text):
                transcript.say("system", text)
        for turn in self.messages:
            turn.add_to(transcript, self.toolset)
        form = self.output_config.format or self.output_format
        return self.as_chat(
            messages=transcript.messages,
            continue_final_message=self.messages[-1].role == "assistant",
            tools=self.toolset.for_chat(),
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=form and form.for_chat(),
            reasoning_effort=self.output_config.effort,
            thinking_token_budget=self.thinking.budget_tokens,
            chat_template_kwargs={"enable_thinking": self.thinks} | self.chat_template_kwargs,
            **fields,
        )


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=0)  # 0 only fills the cache
    stop_sequences: list[str] = Field([])
    stream: bool = False
