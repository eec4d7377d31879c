"""Fits the order of a chat's roles to a template.

Every change is made where the message stands, and depends only on what came before it. So a longer history begins as
the shorter one did, and its prompt finds that one's in the cache.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from gateway.text.turns.template import TemplateSupport

Json = dict[str, Any]

# What is said in a turn that a template demands and the history lacks.
FILLERS = {"user": "Go on.", "assistant": "OK."}


def place_system_messages(messages: list[Json], support: TemplateSupport) -> list[Json]:
    """For a template that takes one system message at most: each later one joins the message before it.

    After a tool's result, a turn of its own would look like a new question, and templates drop reasoning at those.
    """
    if support.later_system:
        return messages
    runs: list[list[Json]] = []
    for message in messages:
        if message["role"] != "system" or not runs:
            runs.append([message])
        elif runs[-1][0]["role"] == "assistant":
            runs.append([message | {"role": "user"}])
        else:
            runs[-1].append(message)
    return list(map(_joined, runs))


def without_system(messages: list[Json]) -> list[Json]:
    """The history with its first message, if that is the system's, at the start of the user's first turn."""
    if messages[0]["role"] != "system":
        return messages
    end = 2 if messages[1:] and messages[1]["role"] == "user" else 1
    return [_joined(messages[:end]) | {"role": "user"}, *messages[end:]]


def merge_repeats(messages: Iterable[Json]) -> list[Json]:
    """The history with each run of the user's messages as one, and likewise the assistant's up to a call."""
    runs: list[list[Json]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if message["role"] in FILLERS and message["role"] == last.get("role") and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": _joined(run)["content"]} for run in runs]


def alternate(messages: list[Json]) -> Iterator[Json]:
    """The history with fillers, so that user and assistant take turns. Calls and results are no turns."""
    due = "user"
    for at, message in enumerate(messages):
        if message["role"] in FILLERS:
            if message["role"] != due:
                # Mistral's templates list the tools at every message that equals the user's last, so no two may.
                yield {"role": due, "content": FILLERS[due], "place": at}
            due = "assistant" if message["role"] == "user" or "tool_calls" in message else "user"
        yield message


def open_with_user(messages: list[Json], support: TemplateSupport) -> list[Json]:
    """The history with a filler after its system messages, if the template needs the user to speak there."""
    roles = [message["role"] for message in messages]
    at = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
    if roles[at : at + 1] == ["user"] or (
        (support.assistant_first or at == len(roles)) and (support.no_user or "user" in roles)
    ):
        return messages
    return [*messages[:at], {"role": "user", "content": FILLERS["user"]}, *messages[at:]]


def _joined(run: list[Json]) -> Json:
    return run[0] | {"content": "\n\n".join(filter(None, (message["content"] for message in run)))}
