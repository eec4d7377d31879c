"""What one request's answer may hold, and the grammar that says so."""

import json
import re
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

from gateway.text.grammar.notation import ValueTypes
from gateway.text.turns.forms import ID, Spellings, ThoughtForm
from gateway.text.turns.style import MARK, Style
from gateway.text.vocabulary import Vocabulary

Thinking = Literal["maybe", "begun", "no"]


@dataclass(frozen=True)
class AnswerLayout:
    """The parts that one answer may have: reasoning, text and calls."""

    style: Style
    thinking: Thinking
    text: Literal["free", "format", "none"] = "free"
    tools: tuple[str, ...] = ()  # those that may be called
    parallel: bool = True
    custom_tools: frozenset[str] = frozenset()  # those whose input is free text
    types: dict[str, ValueTypes | None] = field(default_factory=dict)  # from each tool's rule

    @property
    def thought(self) -> ThoughtForm | None:
        return None if self.thinking == "no" else self.style.thought

    @property
    def plain(self) -> bool:
        """Whether there is nothing to parse."""
        return not (self.thought or self.tools or self.style.calls.text_openers)

    @property
    def openers(self) -> Spellings:
        return tuple(opener for opener in self.style.calls.openers if self.tools and not self._is_unsure(opener))

    @property
    def heads(self) -> list[tuple[str, int, str]]:
        """Where a call begins as the format's JSON may, it is known only by all that comes before its arguments.

        Each is an opener, the place of a tool, and the whole text."""
        form = self.style.calls
        unsure = filter(self._is_unsure, form.openers)
        parts = product(unsure, form.to_name, enumerate(self.tools), form.to_arguments)
        return [(opener, at, opener + before + name + after) for opener, before, (at, name), after in parts]

    def _is_unsure(self, opener: str) -> bool:
        return self.text == "format" and opener.startswith("{")

    @property
    def late_openers(self) -> Spellings:
        return self.style.calls.late_openers if self.tools and self.text == "free" else ()


def thinking_after(prompt: list[int], style: Style, vocabulary: Vocabulary, prefix: str = "") -> Thinking:
    """Whether the answer may reason. A template may open the reasoning, or turn it off by writing an empty one.

    A format that must begin with `prefix` may spell out the thought too, and then it is all content.
    """
    if style.thought is None:
        return "no"
    pieces = (style.marks.get(index) or vocabulary.pieces[index].decode(errors="replace") for index in prompt[-32:])
    tail = "".join(pieces).rstrip()
    if tail.endswith(style.thought.open.rstrip()):
        return "begun"
    if prefix.startswith(style.thought.open):
        return "no"
    # Where a turn is made of messages, what closes a thought also ends every prompt.
    return "no" if tail.endswith(style.thought.close) and not style.calls.text_openers else "maybe"


def mid_text(style: Style) -> Style:
    """The style of an answer whose text has begun in the prompt, and so has none of the ways to begin."""
    form = style.calls
    return replace(
        style, calls=replace(form, openers=form.late_openers, text_openers=(), aside_openers=(), aside_close="")
    )


def lark(layout: AnswerLayout) -> str:
    """A layout's grammar. It refers to the rules `format`, and `tool_0` and so on for each tool's arguments."""
    return _Grammar(layout).text()


class _Grammar:
    """The writer of one layout's grammar."""

    def __init__(self, layout: AnswerLayout) -> None:
        self._layout = layout
        self._form = layout.style.calls
        self._ids = {mark: index for index, mark in layout.style.marks.items()}
        self._rules = [r"TURN_TEXT: /(?s:.*)/"]
        # Line breaks may come before an opener where they could as well begin the text.
        self._breaks = r"/\n*/ " if layout.text == "free" and not self._form.text_openers else ""
        if layout.text == "none" and layout.style.thought and not self._form.text_openers:
            self._breaks = r"/\n{0,2}/ "  # models differ in how many they put around a thought

    def text(self) -> str:
        layout, thoughts, asides = self._layout, "", ""
        if thought := layout.thought:
            free, begun = layout.text == "free", layout.thinking == "begun"
            rest = f"{self._until(thought.close)} {self._spell(thought.gap) if layout.text == 'format' else ''}"
            thoughts = rest if begun else ""
            if free or not begun:  # free text could hold a second thought, so the parser looks for one
                thoughts += f" ({self._opener(thought.open)} {rest}){'*' if free else '?'}"
        if layout.text == "free" and layout.tools and self._form.aside_openers:
            asides = f"({self._any(self._form.aside_openers)} {self._until(self._form.aside_close)})?"
        ways = [f"{self._opener(opener)} turn_calls" for opener in layout.openers]
        ways += [f"{self._until(opener)} turn_calls" for opener in layout.late_openers]
        for _, at, head in layout.heads:  # in the same lexemes as JSON, or the longer one would shut the other out
            lexemes = " ".join(map(json.dumps, re.findall(r'"[^"]*"|[^"]+', head)))
            ways.append(f"{lexemes} tool_{at} {self._any(self._form.after)} {self._any(self._form.end)}")
        if layout.text != "none":
            body = "format" if layout.text == "format" else self._free_text()
            ways.append(f"{self._any(self._form.text_openers or ('',))} {body}")
        if layout.tools:
            self._add_calls()
        return "\n".join([f"start: {thoughts} {asides} ({' | '.join(ways)})", *self._rules, ""])

    def _add_calls(self) -> None:
        form = self._form
        more = f"({self._any(form.to_next)} turn_call)*" if form.to_next and self._layout.parallel else ""
        calls = (f"{json.dumps(name)} turn_to_arguments tool_{at}" for at, name in enumerate(self._layout.tools))
        self._rules += [
            f"turn_calls: {self._any(form.to_name)} turn_call {more} {self._any(form.end)}",
            f"turn_call: ({' | '.join(calls)}) {self._any(form.after)}",
            f"turn_to_arguments: {self._any(form.to_arguments)}",
        ]

    def _free_text(self) -> str:
        """With no tool to call, the text may not begin a call. A special token is never text anyway."""
        banned = [opener for opener in self._form.late_openers if not self._layout.tools and not MARK.match(opener)]
        if not banned:
            return "TURN_TEXT"
        self._rules.append(f"TURN_NO_CALL: TURN_TEXT & ~(TURN_TEXT {self._any(tuple(banned))} TURN_TEXT)")
        return "TURN_NO_CALL"

    def _opener(self, marker: str) -> str:
        """Where text could go on as well, a lazy lexeme wins as soon as it is whole, just as in the parser."""
        return self._lazily(self._breaks, marker)

    def _until(self, marker: str) -> str:
        return self._lazily("TURN_TEXT ", marker)

    def _lazily(self, before: str, marker: str) -> str:
        text = MARK.split(marker)[0]
        if not text:
            return before + self._spell(marker)
        name = f"turn_part_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: {before}{json.dumps(text)}")
        return f"{name} {self._spell(marker[len(text) :])}"

    def _any(self, spellings: Spellings) -> str:
        written = [self._spell(each) for each in spellings if each]
        return f"({' | '.join(written)}){'?' if '' in spellings else ''}" if written else ""

    def _spell(self, marker: str) -> str:
        def text(part: str) -> str:
            return " /[A-Za-z0-9]{9}/ ".join(json.dumps(each) if each else "" for each in part.split(ID))

        return " ".join(f"<[{self._ids[part]}]>" if part in self._ids else text(part) for part in MARK.split(marker))
