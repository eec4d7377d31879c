"""An answer that may hold reasoning or calls. Other answers never come here, and pay nothing for it."""

from typing import NamedTuple

from gateway.text.answer import Answer, Delta, Detokenizer, Token
from gateway.text.turns.layout import AnswerLayout
from gateway.text.turns.parser import Parser
from workers.protocol.messages import Event, GenerateRequest


class ThinkingBudget(NamedTuple):
    """How many tokens an answer may reason for, and the ids that then close its thought."""

    tokens: int
    closing: list[int]

    def within(self, max_tokens: int) -> "ThinkingBudget":
        """The budget, lowered if it would leave the answer no room."""
        room = max_tokens - len(self.closing)
        return self if self.tokens < room else self._replace(tokens=room * 3 // 4)


class ParsedAnswer(Answer):
    """An answer with reasoning or calls. Stop strings end its content, but neither a thought nor a call."""

    def __init__(
        self,
        index: int,
        request: GenerateRequest,
        decoder: Detokenizer,
        stops: list[str],
        layout: AnswerLayout,
        budget: ThinkingBudget | None = None,
    ):
        super().__init__(index, request, decoder, stops)
        self._plain = False
        self._marks = layout.style.marks
        self._parser = Parser(layout)
        self._budget = budget and budget.within(request.max_tokens)

    def take(self, event: Event) -> Delta:
        delta = super().take(event)
        if delta.finish == "stop" and not self._stops.stopped:
            if self._parser.in_call:
                delta.finish = self.finish = "length"
            elif self._parser.calls:
                delta.finish = "tool_calls"
        return delta

    def _take_each(self, event: Event, delta: Delta) -> None:
        logprobs, parser = event.get("logprobs"), self._parser
        for place, token in enumerate(event["ids"]):
            self.ids.append(token)
            if token in self.request.stop_ids:
                break
            sent, thinking = len(delta.text), parser.thinking
            parser.feed(self._marks.get(token) or self._decoder.push(token), delta)
            is_thought = thinking or parser.thinking
            self.reasoning_tokens += is_thought
            if logprobs:
                self._held.append(Token(token, self._decoded, logprobs[place], is_thought))
            if not self._pass_stops(delta, sent):
                return
            if self._budget and parser.thinking and self._close_thought(self._budget, delta):
                return
        if "finish" in event:
            sent = len(delta.text)
            parser.flush(delta)
            self._pass_stops(delta, sent)

    def _close_thought(self, budget: ThinkingBudget, delta: Delta) -> bool:
        """End a thought that has used its budget, as if the model had. Any worker can go on from there."""
        has_room = len(self.ids) + len(budget.closing) < self.request.max_tokens
        is_clean_cut = not (self._decoder.mid_character or self._parser.mid_marker)
        if self.reasoning_tokens >= budget.tokens and has_room and is_clean_cut:
            for token in budget.closing:
                self._parser.feed(self._marks.get(token) or self._decoder.push(token), delta)
            self.ids += budget.closing
            self.reasoning_tokens += len(budget.closing)
            self.diverged = True
        return self.diverged

    def _pass_stops(self, delta: Delta, sent: int) -> bool:
        """Put the delta's text after `sent` through the stop strings. False if one of them ends the answer."""
        if text := delta.text[sent:]:
            self._decoded += len(text)
            if len(self.ids) > self.request.min_tokens:
                delta.text = delta.text[:sent] + self._stops.push(text)
        if self._stops.stopped:
            delta.calls.clear()  # the token that ended the text may have begun a call too
        elif self._parser.in_call:
            delta.text += self._stops.flush()
        return not self._stops.stopped
