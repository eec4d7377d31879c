"""Fits a chat with tools to what the model's template accepts."""

import hashlib
import re
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from gateway.text.turns.builtin import plain_messages
from gateway.text.turns.style import Style

Json = dict[str, Any]


def fit(style: Style, messages: list[Json], tools: list[Json]) -> tuple[list[Json], Json]:
    """The messages, and the further arguments of `apply_chat_template`, of which `tools` is one."""
    if not tools and not any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        return messages, {}
    messages = _results_in_order(messages)
    if style.built_in:
        return plain_messages(messages, tools, style.takes_system, style.needs_examples), {}
    if style.calls.short_ids:
        messages = list(map(_with_short_ids, messages))
    if style.calls.text_is_thought:
        messages = list(map(_with_text_as_thought, messages))
    if not style.calls.to_next:
        messages = list(_one_call_a_turn(messages))
    # Given an empty list, Llama 3's template would still ask for a call.
    return messages, {"tools": tools} if tools or style.has_tool_template else {}


def _results_in_order(messages: list[Json]) -> list[Json]:
    """Clients send results as they come, but few templates print ids: only its place ties a result to its call."""
    ordered: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {call["id"]: at for at, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.get("tool_call_id"), len(places)))
    return ordered


def _with_short_ids(message: Json) -> Json:
    def short(name: str) -> str:
        return name if re.fullmatch("[A-Za-z0-9]{9}", name) else hashlib.sha256(name.encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id", ""))} if message["role"] == "tool" else message


def _with_text_as_thought(message: Json) -> Json:
    if "tool_calls" in message and message["content"] and "reasoning_content" in message:
        return message | {"content": "", "reasoning_content": f"{message['reasoning_content']}\n{message['content']}"}
    return message


def _one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    """Parallel calls, as another model may have made, become turns of their own, each with its result."""
    waiting: deque[Json] = deque()
    for message in messages:
        while waiting and message["role"] != "tool":  # calls that got no result
            yield waiting.popleft()
        if calls := message.get("tool_calls"):
            waiting += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
            yield message | {"tool_calls": calls[:1]}
        else:
            yield message
            if waiting:
                yield waiting.popleft()
    yield from waiting
