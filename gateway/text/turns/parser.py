"""The one parser: it splits a model's text into reasoning, content and calls, wherever the text is cut.

Once a call begins the grammar guarantees its form, so the parser needs only to find its name and its arguments.
"""

import re
import secrets
from collections.abc import Callable, Iterator

from gateway.text.answer import CallDelta, Delta
from gateway.text.turns.custom import InputDecoder
from gateway.text.turns.forms import NAME_CHARACTERS, Spellings
from gateway.text.turns.layout import AnswerLayout
from gateway.text.turns.readers import Buffer, read_arguments
from gateway.text.turns.style import MARK

State = Callable[[Delta], bool]  # reads from the buffer into the delta; False if it needs more text

_NAME_END = re.compile(f"[^{NAME_CHARACTERS}]")


class Parser:
    """The splitter of an answer's text into reasoning, content and calls, as it comes."""

    def __init__(self, layout: AnswerLayout) -> None:
        self._layout = layout
        self._form = form = layout.style.calls
        self._free = layout.text == "free"
        self._buffer = Buffer()
        self._spaces = ""  # held back, since they are dropped if the reasoning ends or a call begins
        self._fresh = True  # nothing of this thought or text is out yet
        self._after_thought = False
        self._reader: Iterator[str | None] = iter(())  # of the call's arguments
        self._input: InputDecoder | None = None  # while a custom tool is called
        self.calls = 0
        self.in_call = False

        thought = layout.thought
        self._closes = (thought.close + (thought.gap if layout.text == "format" else ""),) if thought else ()
        self._text_ends = (*layout.late_openers, *filter(None, [form.aside_close]))
        # How the answer may begin, with the state that follows and how much of the text it is done with.
        self._ways: dict[str, tuple[State, int]] = {each: (self._begin_calls, len(each)) for each in layout.openers}
        self._ways |= {head: (self._begin_calls, len(opener)) for opener, _, head in layout.heads}
        self._ways |= {each: (self._text, len(each)) for each in (*form.text_openers, *form.aside_openers)}
        self._ways |= {thought.open: (self._thought, len(thought.open))} if thought else {}
        self._state: State = self._thought if layout.thinking == "begun" else self._start

    @property
    def thinking(self) -> bool:
        return self._state == self._thought

    @property
    def mid_marker(self) -> bool:
        return bool(self._buffer.text)

    def feed(self, text: str, delta: Delta) -> None:
        self._buffer.text += text
        while self._state(delta):
            pass

    def flush(self, delta: Delta) -> None:
        """At the answer's end, what was held back turns out to be no marker."""
        if self.thinking:
            delta.reasoning += self._trimmed(self._buffer.text)
        elif self._state == self._text or (self._state == self._start and not self._form.text_openers):
            delta.text += self._content(self._buffer.text) + self._spaces
        self._buffer.text = self._spaces = ""

    def _start(self, delta: Delta) -> bool:
        text = self._buffer.text if self._layout.text == "format" else self._buffer.text.lstrip("\n")
        for opener, (state, length) in self._ways.items():
            if text.startswith(opener):
                self._buffer.text, self._state, self._fresh = text[length:], state, True
                return True
        if not text or any(opener.startswith(text) for opener in self._ways):
            return False
        self._state, self._fresh = self._text, True
        return True

    def _thought(self, delta: Delta) -> bool:
        text, found = self._buffer.read_to(self._closes)
        delta.reasoning += self._trimmed(text)
        if found:
            self._state, self._spaces, self._fresh, self._after_thought = self._start, "", True, True
            if not self._free:
                self._ways = {opener: way for opener, way in self._ways.items() if way[0] != self._thought}
        return bool(found)

    def _text(self, delta: Delta) -> bool:
        text, found = self._buffer.read_to(self._text_ends)
        delta.text += self._content(text)
        if found == self._form.aside_close:
            self._state = self._start
        elif found:
            self._state = self._begin_calls
        return bool(found)

    def _begin_calls(self, delta: Delta) -> bool:
        self.in_call = True
        return self._skip_to_name(self._form.to_name)

    def _between_calls(self, delta: Delta) -> bool:
        return self._skip_to_name(self._form.to_next)

    def _skip_to_name(self, markers: Spellings) -> bool:
        if "" not in markers and not self._buffer.read_to(markers)[1]:
            return False
        self._state, self.in_call = self._call_name, True
        return True

    def _call_name(self, delta: Delta) -> bool:
        if (end := _NAME_END.search(self._buffer.text)) is None:
            return False
        name = self._buffer.text[: end.start()]
        self._input = InputDecoder() if name in self._layout.custom_tools else None
        delta.calls.append(CallDelta(self.calls, f"call_{secrets.token_hex(12)}", name, custom=bool(self._input)))
        self.calls += 1
        self._reader = read_arguments(self._buffer, self._form, self._layout.types.get(name))
        self._state = self._arguments
        return True

    def _arguments(self, delta: Delta) -> bool:
        for text in self._reader:
            if text is None:
                return False
            if text := self._input.push(text) if self._input else text:
                if not delta.calls:
                    delta.calls.append(CallDelta(self.calls - 1, custom=bool(self._input)))
                delta.calls[-1].arguments += text
        self._state, self.in_call = self._between_calls, False
        return True

    def _content(self, text: str) -> str:
        if not self._free:
            return MARK.sub("", text) if self._layout.text == "format" else ""
        return self._trimmed(text, start=self._after_thought, end=bool(self._layout.late_openers))

    def _trimmed(self, text: str, start: bool = True, end: bool = True) -> str:
        text = MARK.sub("", text)
        if self._fresh and start:
            text = text.lstrip()
        kept = text.rstrip() if end else text
        if not kept:
            self._spaces += text
            return ""
        text, self._spaces, self._fresh = self._spaces + kept, text[len(kept) :], False
        return text
