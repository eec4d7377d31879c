"""The one parser: it splits a model's text into reasoning, content and calls, wherever the text is cut.

Once a call begins the grammar guarantees its form, so the parser needs only to find its name and its arguments.
"""

import re
import secrets
from collections.abc import Callable

from gateway.text.answer import CallDelta, Delta
from gateway.text.stops import unfinished
from gateway.text.turns.forms import NAME_CHARACTERS, Spellings
from gateway.text.turns.layout import Layout
from gateway.text.turns.style import MARK

State = Callable[[Delta], bool]  # reads from the buffer into the delta; False if it needs more text

_NAME_END = re.compile(f"[^{NAME_CHARACTERS}]")
_JSON_SYNTAX = re.compile(r'\\.?|["{}]', re.DOTALL)


class Parser:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._form = form = layout.style.calls
        self._free = layout.text == "free"
        self._buffer = ""
        self._spaces = ""  # held back, since they are dropped if the reasoning ends or a call begins
        self._fresh = True  # nothing of this thought or text is out yet
        self._after_thought = False
        self._depth = 0
        self._in_string = False
        self.calls = 0
        self.in_call = False

        thought = layout.thought
        self._closes = (thought.close + ("" if self._free else thought.gap),) if thought else ()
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

    def feed(self, text: str, delta: Delta) -> None:
        self._buffer += text
        while self._state(delta):
            pass

    def flush(self, delta: Delta) -> None:
        """At the answer's end, what was held back turns out to be no marker."""
        if self.thinking:
            delta.reasoning += self._trimmed(self._buffer)
        elif self._state == self._text or (self._state == self._start and not self._form.text_openers):
            delta.text += self._content(self._buffer) + self._spaces
        self._buffer = self._spaces = ""

    def _start(self, delta: Delta) -> bool:
        text = self._buffer.lstrip("\n") if self._free else self._buffer
        for opener, (state, length) in self._ways.items():
            if text.startswith(opener):
                self._buffer, self._state, self._fresh = text[length:], state, True
                return True
        if not text or any(opener.startswith(text) for opener in self._ways):
            return False
        self._state, self._fresh = self._text, True
        return True

    def _thought(self, delta: Delta) -> bool:
        text, found = self._read_to(self._closes)
        delta.reasoning += self._trimmed(text)
        if found:
            self._state, self._spaces, self._fresh, self._after_thought = self._start, "", True, True
            if not self._free:
                self._ways = {opener: way for opener, way in self._ways.items() if way[0] != self._thought}
        return bool(found)

    def _text(self, delta: Delta) -> bool:
        text, found = self._read_to(self._text_ends)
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
        if "" not in markers and not self._read_to(markers)[1]:
            return False
        self._state, self.in_call = self._call_name, True
        return True

    def _call_name(self, delta: Delta) -> bool:
        if (end := _NAME_END.search(self._buffer)) is None:
            return False
        delta.calls.append(CallDelta(self.calls, f"call_{secrets.token_hex(12)}", self._buffer[: end.start()]))
        self.calls += 1
        self._state = self._before_arguments
        return True

    def _before_arguments(self, delta: Delta) -> bool:
        if not self._read_to(("{",))[1]:
            return False
        self._buffer, self._state = "{" + self._buffer, self._arguments
        return True

    def _arguments(self, delta: Delta) -> bool:
        end = len(self._buffer)
        for match in _JSON_SYNTAX.finditer(self._buffer):
            if match[0] == "\\":  # what it escapes is yet to come
                end = match.start()
            elif match[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (match[0] == "{") - (match[0] == "}")
                if not self._depth:
                    end, self._state, self.in_call = match.end(), self._between_calls, False
                    break
        if text := MARK.sub("", self._buffer[:end]):
            if not delta.calls:
                delta.calls.append(CallDelta(self.calls - 1))
            delta.calls[-1].arguments += text
        self._buffer = self._buffer[end:]
        return not self.in_call

    def _read_to(self, markers: Spellings) -> tuple[str, str | None]:
        """Take the text up to the first marker, and that marker; failing one, all that can't be a marker's start."""
        text = self._buffer
        if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
            at, marker = min(found)
            self._buffer = text[at + len(marker) :]
            return text[:at], marker
        safe = unfinished(text, markers)
        self._buffer = text[safe:]
        return text[:safe], None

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
