"""One choice's answer as it grows: a worker's events go in, and deltas of text come out."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from gateway.text.decoding import Decoder
from gateway.text.stops import StopMatcher
from gateway.text.tokenizer import Tokenizer
from workers.protocol.messages import Event, Finish, GenerateRequest, Logprob


class Token(NamedTuple):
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
    arguments: str = ""


@dataclass
class Delta:
    """Within one delta, reasoning comes before text, and text before calls."""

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


class Echo(NamedTuple):
    """A prompt, to be repeated before its answer."""

    text: str
    offsets: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, sent: str | list[int], ids: list[int]) -> "Echo":
        """A text comes back as it was sent, since decoding its ids can change spaces and add a BOS."""
        decoder, text, offsets = Decoder(tokenizer.vocabulary), "", []
        for token in ids:
            piece = tokenizer.vocabulary.pieces[token] if 0 <= token < len(tokenizer.vocabulary.pieces) else None
            offsets.append(len(text))
            if piece is not None:  # an id out of range is refused later
                shown = isinstance(sent, list) or sent.startswith(piece.decode(errors="replace"), len(text))
                text += decoder.push(token, show_special=shown)
        return cls(text, offsets) if isinstance(sent, list) else cls(sent, [min(at, len(sent)) for at in offsets])


class Answer:
    """It holds every token so far, which is what lets another worker take over."""

    def __init__(
        self, index: int, request: GenerateRequest, decoder: Decoder, stops: list[str], echo: Echo | None = None
    ) -> None:
        self.index = index
        self.request = request
        self.ids: list[int] = []
        self.begun = False
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.finish: Finish | None = None
        self._decoder = decoder
        self._stops = StopMatcher(stops)
        self._plain = not stops and request.logprobs is None  # nothing needs to know where tokens end
        self._echo = echo
        self._decoded = self._sent = 0  # in characters
        self._held: deque[Token] = deque()  # logprobs wait for their text

    def remainder(self) -> GenerateRequest:
        """What to ask a worker for."""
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
                    delta.tokens += map(
                        Token, self.request.prompt, self._echo.offsets, [None, *event["prompt_logprobs"]]
                    )
        if self._plain and event.get("finish") != "stop":
            self.ids += event["ids"]
            delta.text += self._decoder.push_all(event["ids"])
        else:
            self._take_each(event, delta)
        self.finish = "stop" if self._stops.stopped else event.get("finish")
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
