"""Forms from a tokenizer's `response_template`, for a family that has no row in `forms.py`.

A response template has patterns to parse by, but a grammar must spell each marker. So the patterns only show where the
markers are, in a call that the chat template has written.
"""

import re
from collections.abc import Iterator
from typing import Any

from gateway.text.turns.forms import Braces, CallForm, Tags, ThoughtForm

Json = dict[str, Any]


def declared_thoughts(fields: Json) -> Iterator[ThoughtForm]:
    for name in ("reasoning_content", "thinking", "reasoning"):
        opening, closing = (_fixed(fields.get(name, {}), end) for end in ("open", "close"))
        if opening and closing:
            yield ThoughtForm(opening, closing)


def declared_calls(fields: Json, turn: str) -> Iterator[CallForm]:
    """Forms that `turn`, which ends with the probe's call, may be in."""
    field, at = fields.get("tool_calls", {}), turn.rfind("probe_tool")
    openings = [each for each in _matches(field, "open", turn) if each.start() <= at]
    closings = [each for each in _matches(field, "close", turn) if each.end() > at]
    if not (openings and closings):
        return
    head = turn[openings[-1].start() : at].lstrip()
    tail = turn[at + len("probe_tool") : closings[0].end()].rstrip()
    opener = re.match(r"<[^>]*>|\[[^]]*\]|.*", head, re.DOTALL)  # the grammar takes over from its first tag
    if opener and opener[0] and (found := _arguments(field, tail)):
        start, end, notation = found
        yield CallForm(
            "response template",
            openers=(opener[0],),
            late_openers=(opener[0],),
            to_name=(head[opener.end() :],),
            to_arguments=(tail[:start],),
            notation=notation,
            after=(tail[end:],),
            to_next=(f"\n{head}", head),
        )


def _arguments(field: Json, tail: str) -> tuple[int, int, Tags | Braces | None] | None:
    """Where the probe's arguments begin and end, and their notation."""
    options = field.get("content_args", {})
    if field.get("content") == "xml-inline":
        for tag in _matches(options, "tag", tail):
            if tag.groupdict().keys() == {"key", "value"}:
                start, end = tag.start(), tag.start() + len(tag[0].rstrip())
                markers = tail[start : tag.start("key")], tail[tag.end("key") : tag.start("value")]
                after_value, rest = tail[tag.end("value") : end], tail[end:]
                gap = rest[: len(rest) - len(rest.lstrip())]
                if all(markers) and after_value:
                    return start, end + len(gap), Tags(*markers, after_value, gap)
        return None
    notation: Braces | None
    match options:
        case {"unquoted_keys": True, "string_delims": [[str(quote), str(closing)]]} if quote == closing:
            found, notation = re.search(r"\{x:1\}", tail), Braces(quote)
        case _:
            found, notation = re.search(r'\{"x": ?1\}', tail), None
    return (*found.span(), notation) if found else None


def _matches(field: Json, end: str, text: str) -> list[re.Match[str]]:
    pattern = re.escape(field[end]) if isinstance(field.get(end), str) else field.get(f"{end}_pattern")
    try:
        return list(re.finditer(pattern, text, re.DOTALL)) if pattern else []
    except re.error:  # transformers reads them with the `regex` package, which has more syntax
        return []


def _fixed(field: Json, end: str) -> str:
    """A field's opening or closing, if it is fixed text, white space aside."""
    pattern = str(field.get(f"{end}_pattern", "")).removeprefix(r"\s*").removesuffix(r"\s*")
    is_fixed = re.fullmatch(r"(?:[^\\.^$*+?()\[{|]|\\\W)*", pattern)
    return field[end] if isinstance(field.get(end), str) else re.sub(r"\\(.)", r"\1", pattern) if is_fixed else ""
