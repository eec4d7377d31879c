"""An answer that may hold reasoning or calls. Other answers never come here, and pay nothing for it."""

from gateway.text.answer import Answer, Delta, Token
from gateway.text.decoding import Decoder
from gateway.text.turns.layout import Layout
from gateway.text.turns.parser import Parser
from workers.protocol.messages import Event, GenerateRequest


class ParsedAnswer(Answer):
    """Stop strings apply to its content alone: they end neither a thought nor a call's arguments."""

    def __init__(self, index: int, request: GenerateRequest, decoder: Decoder, stops: list[str], layout: Layout):
        super().__init__(index, request, decoder, stops)
        self._plain = False
        self._marks = layout.style.marks
        self._parser = Parser(layout)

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
        if "finish" in event:
            sent = len(delta.text)
            parser.flush(delta)
            self._pass_stops(delta, sent)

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
