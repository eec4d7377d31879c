"""Reads a call's arguments as they come, in any notation, and gives them as JSON.

A reader is a generator. It yields pieces of the JSON, and None when it needs more text in its buffer.
"""

import json
import re
from collections.abc import Generator, Iterator

from gateway.text.answer import unfinished
from gateway.text.grammar.notation import OPENINGS, SCALARS, WORDS, ValueTypes
from gateway.text.turns.forms import Braces, CallForm, Spellings, Tags
from gateway.text.turns.style import MARK

Reader = Iterator[str | None]

_JSON_SYNTAX = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)
_WORD = re.compile(r"[A-Za-z0-9.+-]*")  # holds any number, boolean or null


class Buffer:
    """The text of an answer that has come, and is not yet read."""

    def __init__(self) -> None:
        self.text = ""

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def read_to(self, markers: Spellings) -> tuple[str, str | None]:
        """Take the text up to the first marker, and that marker; failing one, all that can't be a marker's start."""
        if found := [(at, marker) for marker in markers if (at := self.text.find(marker)) >= 0]:
            at, marker = min(found)
            return self.take(at), self.take(len(marker))
        return self.take(unfinished(self.text, markers)), None

    def wait_for(self, *markers: str) -> Generator[None, None, tuple[str, str]]:
        """As `read_to`, once a marker has come."""
        text = ""
        while True:
            more, found = self.read_to(markers)
            text += more
            if found:
                return text, found
            yield None


def read_arguments(buffer: Buffer, form: CallForm, types: ValueTypes | None) -> Reader:
    """The arguments of the call whose name the buffer begins with."""
    if isinstance(form.notation, Tags):
        yield from _tags(buffer, form.notation, form.after, types or ValueTypes({}, []))
        return
    yield from buffer.wait_for("{")
    buffer.text = "{" + buffer.text
    yield from _braces(buffer, form.notation) if form.notation else _json(buffer)


def _json(buffer: Buffer) -> Reader:
    """An object or an array, as it is written."""
    depth, in_string = 0, False
    while True:
        end = len(buffer.text)
        for match in _JSON_SYNTAX.finditer(buffer.text):
            if match[0] == "\\":  # what it escapes is yet to come
                end = match.start()
            elif match[0] == '"':
                in_string = not in_string
            elif not in_string:
                depth += (match[0] in ("{", "[")) - (match[0] in ("}", "]"))
                if not depth:
                    yield MARK.sub("", buffer.take(match.end()))
                    return
        yield MARK.sub("", buffer.take(end))
        yield None


def _tags(buffer: Buffer, tags: Tags, ends: Spellings, types: ValueTypes) -> Reader:
    yield "{"
    separator = ""
    while (yield from buffer.wait_for(tags.before_key, *ends))[1] == tags.before_key:
        key, _ = yield from buffer.wait_for(tags.before_value)
        yield f"{separator}{_dumps(key)}: "
        yield from _tagged_value(buffer, tags.after_value, types.of(key))
        separator = ", "
    yield "}"


def _tagged_value(buffer: Buffer, end: str, types: list[str]) -> Reader:
    """A value is a string unless it is written like another of its types."""
    while len(buffer.text) < 2 and not buffer.text.startswith(end):
        yield None
    if any(re.match(OPENINGS[each], buffer.text) for each in types if each in OPENINGS):
        yield from _json(buffer)
        yield from buffer.wait_for(end)
        return
    scalars = [SCALARS[each] for each in types if each in SCALARS]
    word, found = "", None
    while scalars and not found:
        more, found = buffer.read_to((end,))
        word += more
        if not _WORD.fullmatch(more):
            break
        if not found:
            yield None
    if any(re.fullmatch(each, word) for each in scalars):
        yield _scalar(word)
    else:
        buffer.text = word + (found or "") + buffer.text
        yield from _string(buffer, end)


def _braces(buffer: Buffer, braces: Braces) -> Reader:
    quote, opened, key_is_due = braces.quote, list[str](), False
    while True:
        while not buffer.text:
            yield None
        first = buffer.text[0]
        if first in "{}[],:":
            yield buffer.take(1) + (" " if first in ",:" else "")
            opened = [*opened, first] if first in "{[" else opened[:-1] if first in "}]" else opened
            if not opened:
                return
            key_is_due = first in "{," and opened[-1] == "{"
        elif first == quote[0]:
            yield from buffer.wait_for(quote)
            yield from _string(buffer, quote)
        else:
            word, end = yield from buffer.wait_for(*(":" if key_is_due else ",}]"))
            buffer.text = end + buffer.text
            yield _dumps(word) if key_is_due else _scalar(word)


def _string(buffer: Buffer, end: str) -> Reader:
    yield '"'
    while True:
        text, found = buffer.read_to((end,))
        yield _dumps(text)[1:-1]
        if found:
            yield '"'
            return
        yield None


def _scalar(word: str) -> str:
    return json.dumps(WORDS[word]) if word in WORDS else MARK.sub("", word)


def _dumps(text: str) -> str:
    return json.dumps(MARK.sub("", text), ensure_ascii=False)
