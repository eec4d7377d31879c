"""What the dialects share that are translated into a chat: their request, and the names in their errors."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import orjson
from pydantic import Field

from gateway.api.body import Body, parse
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.options import SamplingOptions
from gateway.api.replies import Json
from gateway.errors import ApiError


class TranslatedRequest(SamplingOptions):
    """The fields that pass into the chat as they are."""

    chat_template_kwargs: dict[str, Any] = Field({})

    def as_chat(self, **fields: Any) -> Json:
        return {name: getattr(self, name) for name in TranslatedRequest.model_fields} | fields


async def parse_chat(fields: Json) -> ChatRequest:
    """The chat that a dialect has built, checked just as if a client had sent it."""
    return await parse(ChatRequest, orjson.dumps(fields))


@contextmanager
def own_names(names: Mapping[str, str]) -> Iterator[None]:
    """Make errors about a chat's fields name the dialect's. Each key is a pattern for the start of a path."""

    def rename(path: str) -> str:
        for pattern, name in names.items():
            if match := re.match(rf"{pattern}(?!\w)", path):
                return match.expand(name) + path[match.end() :]
        return path

    try:
        yield
    except ApiError as error:
        error.args = (re.sub(r"(?<=`)[\w.\[\]]+(?=`)", lambda match: rename(match[0]), str(error)),)
        error.param = error.param and rename(error.param)
        raise


class Transcript:
    """Builds a chat's messages from a dialect's smaller pieces."""

    def __init__(self) -> None:
        self._turns: list[Json] = []  # texts stay in pieces until the end, since joining as they come is quadratic

    @property
    def messages(self) -> list[Json]:
        texts = ("content", "reasoning_content")
        return [turn | {name: "\n".join(turn[name]) for name in texts if name in turn} for turn in self._turns]

    def say(self, role: str, text: str) -> None:
        self._turn(role)["content"] += [text] if text else []

    def begin(self, role: str) -> None:
        """Begin a turn, even after one of the same role."""
        self._turns.append({"role": role, "content": []})

    def think(self, text: str) -> None:
        self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, text: str) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": [text]})

    def _turn(self, role: str) -> Json:
        if not self._turns or self._turns[-1]["role"] != role:
            self.begin(role)
        return self._turns[-1]


def require(body: Body, kind: str, *names: str) -> None:
    """Check the fields that an object's `type` needs. A union would put the type in an error's path."""
    if missing := [name for name in names if getattr(body, name) is None]:
        raise ValueError(f"the type {kind!r} needs `{missing[0]}`")
