"""One choice's answer as it grows: a worker's events go in, and deltas of text come out."""

import codecs
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from gateway.text.vocabulary import Vocabulary
from workers.protocol.messages import Event, Finish, GenerateRequest, Logprob


class Token(NamedTuple):
    """One token of an answer, for its logprobs."""

    id: int
    offset: int  # where its text begins, in characters
    logprob: Logprob | None  # None for a prompt's first token
    is_thought: bool = False


@dataclass
class CallDelta:
    """A piece of a tool call. The first piece of each call has its id and name, and later ones only arguments."""

    index: int  # counts up from 0 within an answer
    id: str | None = None
    name: str | None = None
    arguments: str = ""  # JSON, or a custom tool's input
    custom: bool = False


@dataclass
class Delta:
    """What is new in one answer. Reasoning comes before text, and text before calls."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)  # only when logprobs were asked for
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)
    finish: Finish | Literal["tool_calls"] | None = None
    stop: str | None = None  # the stop string that ended the answer, if one did

    def __bool__(self) -> bool:
        return bool(self.text or self.tokens or self.reasoning or self.calls or self.finish)

    def extend(self, later: "Delta") -> None:
        for call in later.calls:
            if self.calls and self.calls[-1].index == call.index:
                self.calls[-1].arguments += call.arguments
            else:
                self.calls.append(replace(call))
        self.reasoning += later.reasoning
        self.stop = later.stop
        self.text += later.text
        self.tokens += later.tokens
        self.finish = later.finish


class Detokenizer:
    """Token ids to text. A character comes out with the last of its bytes, and one that never ends doesn't."""

    def __init__(self, vocabulary: Vocabulary, continues_text: bool = False) -> None:
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip = vocabulary.strips_space and not continues_text

    def push(self, token: int, show_special: bool = False) -> str:
        """The text that one more token completes."""
        if token in self._vocabulary.special and not show_special:
            return ""
        piece = self._vocabulary.pieces[token]
        if self._strip and piece:
            piece, self._strip = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    @property
    def mid_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def push_all(self, tokens: list[int]) -> str:
        if self._strip or not self._vocabulary.special.isdisjoint(tokens):
            return "".join(map(self.push, tokens))
        return self._utf8.decode(b"".join(map(self._vocabulary.pieces.__getitem__, tokens)))


class StopMatcher:
    """A filter that cuts text at the first stop string, and never lets a part of one through."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""  # the longest ending so far that could still grow into a stop string
        self.stopped: str | None = None  # the stop string, once one is found

    def push(self, text: str) -> str:
        """Take more text, and return what is now safe to send."""
        if not self._stops:
            return text
        text = self._held + text
        # The one that ends first wins, so that the result doesn't depend on where tokens happen to end.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, at, self.stopped = min(found)
            self._held = ""
            return text[:at]
        safe = unfinished(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, which at the answer's end turns out to be no stop string."""
        held, self._held = self._held, ""
        return held


def unfinished(text: str, stops: Sequence[str]) -> int:
    """Where the first stop that is unfinished at the end of `text` begins, or the length of `text`.

    All stops are tried together, so that each place that is ruled out is sent, and never looked at again."""
    for at in range(len(text)):
        for stop in stops:
            if stop[0] == text[at] and stop.startswith(text[at:]):
                return at
    return len(text)


class Echo(NamedTuple):
    """A prompt, to be repeated before its answer."""

    text: str
    offsets: list[int]
    tokens: list[Token]  # with logprobs: the choice that scores the prompt fills this in for all

    @classmethod
    def of(cls, vocabulary: Vocabulary, sent: str | list[int], ids: list[int]) -> "Echo":
        """The echo of a prompt. A text comes back as sent, since decoding its ids can change spaces and add a BOS."""
        decoder, text, offsets = Detokenizer(vocabulary), "", []
        for token in ids:
            piece = vocabulary.pieces[token] if 0 <= token < len(vocabulary.pieces) else None
            offsets.append(len(text))
            if piece is not None:  # an id out of range is refused later
                shown = isinstance(sent, list) or sent.startswith(piece.decode(errors="replace"), len(text))
                text += decoder.push(token, show_special=shown)
        if isinstance(sent, list):
            return cls(text, offsets, [])
        return cls(sent, [min(at, len(sent)) for at in offsets], [])


class Answer:
    """One choice of one prompt. It holds every token so far, which is what lets another worker take over."""

    def __init__(
        self, index: int, request: GenerateRequest, decoder: Detokenizer, stops: list[str], echo: Echo | None = None
    ) -> None:
        self.index = index
        self.request = request
        self.ids: list[int] = []
        self.begun = False
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.finish: Finish | None = None
        self.diverged = False  # it has tokens that its worker didn't write, so the rest must be asked for anew
        self._decoder = decoder
        self._stops = StopMatcher(stops)
        self._plain = not stops and request.logprobs is None  # nothing needs to know where tokens end
        self._echo = echo
        self._decoded = self._sent = 0  # in characters
        self._held: deque[Token] = deque()  # logprobs wait for their text

    def remainder(self) -> GenerateRequest:
        """What to ask a worker for."""
        self.diverged = False
        if not self.begun:
            return self.request
        return self.request.model_copy(update={"generated": list(self.ids), "score_prompt": False})

    def take(self, event: Event) -> Delta:
        delta = Delta(self.index)
        if not self.begun:
            self.begun = True
            self.cached_tokens = event.get("cached_tokens", 0)
            if self._echo is not None:
                delta.text, self._decoded = self._echo.text, len(self._echo.text)
                if self.request.score_prompt:
                    logprobs = [None, *event["prompt_logprobs"]]
                    self._echo.tokens[:] = map(Token, self.request.prompt, self._echo.offsets, logprobs)
                delta.tokens += self._echo.tokens
        if self._plain and event.get("finish") != "stop":
            self.ids += event["ids"]
            delta.text += self._decoder.push_all(event["ids"])
        else:
            self._take_each(event, delta)
        self.finish = "stop" if self._stops.stopped else None if self.diverged else event.get("finish")
        delta.finish = self.finish
        if self.finish:
            delta.text += self._stops.flush()
            delta.stop = self._stops.stopped
        self._sent += len(delta.text)
        ended_whole = self.finish and not self._stops.stopped
        while self._held and (ended_whole or self._held[0].offset < self._sent):
            delta.tokens.append(self._held.popleft())
        return delta

    def _take_each(self, event: Event, delta: Delta) -> None:
        logprobs = event.get("logprobs")
        for place, token in enumerate(event["ids"]):
            self.ids.append(token)
            if token in self.request.stop_ids:
                if logprobs and self._echo is not None:  # lm-eval drops the last logprob, taking it for this one
                    self._held.append(Token(token, self._decoded, logprobs[place]))
                break  # it counts as generated, but is no part of the text
            text = self._decoder.push(token)
            if logprobs:
                self._held.append(Token(token, self._decoded, logprobs[place]))
            self._decoded += len(text)
            delta.text += self._stops.push(text) if len(self.ids) > self.request.min_tokens else text
            if self._stops.stopped:
                break
