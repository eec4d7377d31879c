"""Fits a chat to the model's template, so that all of its text reaches the prompt, in order."""

import hashlib
import re
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from gateway.text.turns import roles
from gateway.text.turns.builtin import plain_messages, result_as_text
from gateway.text.turns.style import Style
from gateway.text.turns.template import TemplateSupport, with_parts

Json = dict[str, Any]


def fit(style: Style, messages: list[Json], tools: list[Json]) -> tuple[list[Json], Json]:
    """The messages, and the further arguments of `apply_chat_template`, of which `tools` is one."""
    uses_tools = bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
    # Given an empty list, Llama 3's template would still ask for a call.
    passes_tools = uses_tools and not style.built_in and (bool(tools) or style.has_tool_template)
    support = style.support_with_tools if passes_tools else style.support

    messages = roles.place_system_messages(_results_in_order(messages), support)
    if uses_tools and style.built_in:
        messages = plain_messages(messages, tools, style.needs_examples)
    if not support.empty_answers:
        messages = [each for each in messages if each["role"] != "assistant" or each["content"] or "tool_calls" in each]
    if not support.stray_results:
        messages = list(_without_stray_results(messages))
    if messages and not support.first_system:
        messages = roles.without_system(messages)
    if not support.repeated_roles:
        messages = roles.merge_repeats(messages)
    if uses_tools and not style.built_in:
        messages = _fit_calls(style, support, messages)
    messages = roles.open_with_user(messages, support)
    if not support.repeated_roles:
        messages = list(roles.alternate(messages))
    return messages if support.strings else list(map(with_parts, messages)), {"tools": tools} if passes_tools else {}


def _fit_calls(style: Style, support: TemplateSupport, messages: list[Json]) -> list[Json]:
    if style.calls.short_ids:
        messages = list(map(_with_short_ids, messages))
    if style.calls.notation:
        messages = list(map(_with_names, messages))
    if style.calls.text_is_thought:
        # The template prints such text as reasoning, and so only until the next answer.
        answers = [at for at, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each]
        end = max(answers, default=0)
        messages = [*_text_before_calls(messages[:end]), *map(_with_text_as_thought, messages[end:])]
    elif not support.text_beside_calls:
        messages = list(_text_before_calls(messages, support.thought_before_calls))
    return messages if style.calls.to_next else list(_one_call_a_turn(messages))


def _text_before_calls(messages: list[Json], with_thought: bool = False) -> Iterator[Json]:
    """Text that came with calls becomes a message of its own, and may take along the reasoning that led to it."""
    for message in messages:
        if "tool_calls" in message and message["content"]:
            text, message = {"role": "assistant", "content": message["content"]}, message | {"content": ""}
            if with_thought and "reasoning_content" in message:
                text["reasoning_content"] = message.pop("reasoning_content")
            yield text
        yield message


def _without_stray_results(messages: list[Json]) -> Iterator[Json]:
    """A result that doesn't follow its call, as when a client has trimmed the history, becomes the user's text."""
    after_call = False
    for message in messages:
        if message["role"] != "tool":
            after_call = "tool_calls" in message
        elif not after_call:
            message = {"role": "user", "content": result_as_text(message["content"])}
        yield message


def _results_in_order(messages: list[Json]) -> list[Json]:
    """The results in their calls' order. Clients send them as they come, and few templates print ids."""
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


def _with_names(message: Json) -> Json:
    """These templates raise on arguments that are no object, as when a call was cut short, and on a nameless result."""
    if message["role"] == "tool":
        return {"name": "unknown"} | message  # used only if no call has its id

    def named(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        function = call["function"] | {"arguments": {"arguments": arguments}}
        return call if isinstance(arguments, dict) else call | {"function": function}

    return message | {"tool_calls": list(map(named, message["tool_calls"]))} if "tool_calls" in message else message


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
