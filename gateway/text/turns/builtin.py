"""Tools for a model whose template has none: the offer, the calls and their results become plain messages."""

import json
from typing import Any

from gateway.text.turns.forms import CallForm

Json = dict[str, Any]

BUILT_IN = CallForm(
    "built-in",
    openers=("<tool_call>",),
    late_openers=("<tool_call>",),
    to_name=('{"name": "',),
    to_arguments=('", "arguments": ',),
    after=("}</tool_call>",),
    to_next=('\n<tool_call>{"name": "',),
)

_OFFER = """You can call these tools:
{tools}
To call one, reply with <tool_call>{{"name": "...", "arguments": {{...}}}}</tool_call>
If no tool is needed, just answer."""

# Told only in words, SmolLM2-135M never makes a call. It does after these turns, and their order matters:
# with the plain answer last it stops again. So does the name: after "get_time" it picks any tool named "get_...".
# `python -m benchmarks.tools` measures a change.
_EXAMPLES_NOTE = "The chat begins with examples."
_EXAMPLES = [
    ("user", "What is the largest planet?"),
    ("assistant", "The largest planet is Jupiter."),
    ("user", "What time is it in Oslo?"),
    ("assistant", '<tool_call>{"name": "local_time", "arguments": {"place": "Oslo"}}</tool_call>'),
    ("user", "Result of local_time: 14:05"),
    ("assistant", "It is 14:05 in Oslo."),
]


def plain_messages(messages: list[Json], tools: list[Json], with_examples: bool) -> list[Json]:
    plain: list[Json] = []
    names: dict[str | None, str] = {}  # of the latest calls, by id
    after_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            # Not in tags like a call's, or a small model writes a result where it means to make a call.
            role, content = "user", result_as_text(content, names.get(message.get("tool_call_id")))
        elif calls := message.get("tool_calls"):
            names = {call["id"]: call["function"]["name"] for call in calls}
            content = "\n".join(filter(None, [content, *map(_call, calls)]))
        if role == "user" and after_result:  # many templates insist that roles alternate
            plain[-1]["content"] += f"\n{content}"
        else:
            kept = {key: value for key, value in message.items() if not key.startswith("tool_call")}
            plain.append(kept | {"role": role, "content": content})
        after_result = message["role"] == "tool"
    notes = [_OFFER.format(tools="\n".join(_dumps(tool["function"]) for tool in tools))] if tools else []
    if with_examples:  # even with no tool on offer, or a small model answers a result with another call
        notes.append(_EXAMPLES_NOTE)
        at = next((at for at, message in enumerate(plain) if message["role"] != "system"), len(plain))
        plain[at:at] = [{"role": role, "content": content} for role, content in _EXAMPLES]
    if offer := "\n".join(notes):
        if plain[0]["role"] == "system":
            plain[0]["content"] += f"\n\n{offer}"
        else:
            plain.insert(0, {"role": "system", "content": offer})
    return plain


def result_as_text(result: str, tool: str | None = None) -> str:
    return f"Result of {tool or 'the call'}: {result}"


def _call(call: Json) -> str:
    return f"<tool_call>{_dumps(call['function'])}</tool_call>"


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
