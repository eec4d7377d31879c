"""Finds out which histories a chat template prints whole and in order, by having it render small ones."""

import re
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "X"}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "Probe", "parameters": _PARAMETERS}}
CALL = {"id": "abc123XYZ", "type": "function", "function": {"name": "probe_tool", "arguments": {"x": 1}}}

_MESSAGES: dict[str, Json] = {
    "system": {"role": "system"},
    "user": {"role": "user"},
    "assistant": {"role": "assistant"},
    "silence": {"role": "assistant", "content": ""},
    "call": {"role": "assistant", "content": "", "tool_calls": [CALL]},
    "text+call": {"role": "assistant", "tool_calls": [CALL]},
    "result": {"role": "tool", "tool_call_id": CALL["id"]},
}

# Put before a template, this makes each message's calls a part of its text. It can't be done to the messages, in which
# a control token stays text.
_CALLS_AS_TEXT = r"""
{%- set with_calls = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set turn = namespace(text=message.content) -%}
    {%- for call in message.tool_calls or [] -%}
        {%- set json = call.function | tojson -%}
        {%- set turn.text = (turn.text ~ "\n" if turn.text else "") ~ "<tool_call>\n" ~ json ~ "\n</tool_call>" -%}
    {%- endfor -%}
    {%- set with_calls.messages = with_calls.messages + [dict(message, content=turn.text)] -%}
{%- endfor -%}
{%- set messages = with_calls.messages -%}
"""


@dataclass(frozen=True)
class TemplateSupport:
    """What a template takes without raising, skipping a message or moving one."""

    strings: bool  # as content; otherwise it reads only lists of parts
    first_system: bool
    later_system: bool
    no_user: bool
    assistant_first: bool
    repeated_roles: bool
    empty_answers: bool
    text_beside_calls: bool
    thought_before_calls: bool  # that of a text which a message with calls follows
    stray_results: bool  # those that don't follow a call


def probe(options: Json, tools: list[Json] | None) -> TemplateSupport:
    """What the template supports, given these tools. Some templates change their rules when there are any."""

    def prints(*histories: str, parts: bool) -> bool:
        for history in histories:
            messages = [{"content": f"probe_{at}"} | _MESSAGES[kind] for at, kind in enumerate(history.split())]
            text = render(options, list(map(with_parts, messages)) if parts else messages, tools)
            if re.findall(r"probe_\d", text) != [each["content"] for each in messages if each["content"]]:
                return False
        return True

    parts = not prints("user assistant user", parts=False) and prints("user assistant user", parts=True)
    # A template that fails even this can't be told anything by probing, and gets histories as they are.
    opaque = not prints("user assistant user", parts=parts)

    def takes(*histories: str) -> bool:
        return opaque or prints(*histories, parts=parts)

    return TemplateSupport(
        strings=not parts,
        first_system=takes("system user", "system user assistant user"),
        later_system=takes("system system user", "user system", "user assistant system user"),
        no_user=takes("assistant") and (takes("system") or not takes("system user")),
        assistant_first=takes("assistant user") and _keeps_first_call(options, tools),
        repeated_roles=takes("user user", "user assistant assistant user"),
        empty_answers=takes("user silence user"),
        text_beside_calls=takes("user text+call result"),
        thought_before_calls=_keeps_thought_before_calls(options, tools),
        stray_results=takes("user assistant result"),
    )


def _keeps_first_call(options: Json, tools: list[Json] | None) -> bool:
    """Llama 3's template takes the first message for the user's, whatever its role, and prints only its text."""
    call, user = _MESSAGES["call"], {"role": "user", "content": "Hi"}
    first, second = (render(options, chat, tools).count("probe_tool") for chat in ([call, user], [user, call]))
    return not tools or first >= second


def _keeps_thought_before_calls(options: Json, tools: list[Json] | None) -> bool:
    text = {"role": "assistant", "content": "Well.", "reasoning_content": "probe_0"}
    chat = [{"role": "user", "content": "Hi"}, text, _MESSAGES["call"], _MESSAGES["result"] | {"content": "1"}]
    return "probe_0" in render(options, chat, tools)


def printing_calls(options: Json) -> Json:
    """A tokenizer's options, with a template that prints past calls. SmolLM3's asks for Hermes's, but skips them."""
    user, template = {"role": "user", "content": "Hi"}, options.get("chat_template")
    offer, turn = render(options, [user], [TOOL]), render(options, [user, _MESSAGES["call"]], [TOOL])
    asks = isinstance(template, str) and '<tool_call>\n{"name": ' in offer
    skips = 0 < turn.count("probe_tool") == offer.count("probe_tool")
    return options | {"chat_template": f"{_CALLS_AS_TEXT}{template}"} if asks and skips else options


def with_parts(message: Json) -> Json:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def render(options: Json, messages: list[Json], tools: list[Any] | None) -> str:
    """A chat as the tokenizer with these options would write it, or "" if its template refuses."""
    from transformers.utils.chat_template_utils import render_jinja_template  # late, because it takes a second

    template = options.get("chat_template")
    if isinstance(template, dict):
        template = (tools and template.get("tool_use")) or template.get("default")
    tokens = {name: value for name, value in options.items() if name.endswith("_token")}
    try:
        return str(render_jinja_template([messages], tools=tools, chat_template=template, **tokens)[0][0])
    except Exception:  # a template refuses a chat by raising anything at all
        return ""
