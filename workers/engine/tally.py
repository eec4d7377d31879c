"""Keeps the worker's counters, and words a step's result as the event that its client gets."""

import time

from workers.engine.sequence import Chunk, Result, Sequence
from workers.protocol.messages import Event, Stats


class Tally:
    def __init__(self, seats: int) -> None:
        self.totals = Stats(seats=seats)

    def admitted(self, sequence: Sequence) -> None:
        if sequence.admitted is None:
            sequence.admitted = time.monotonic()
            self.totals.prefix_queries += len(sequence.tokens)

    def found_cached(self, sequence: Sequence, tokens: int) -> None:
        if not sequence.preempted:  # finding its own pages again saves the client nothing
            sequence.cached_tokens += tokens
            self.totals.prefix_hits += tokens

    def event(self, chunk: Chunk, result: Result, ids: list[int]) -> Event:
        """`ids` are those of the result that stand. They have just been added to the sequence."""
        sequence, request = chunk.sequence, chunk.sequence.request
        self.totals.generation_tokens += len(ids)
        if chunk.guesses:
            self.totals.guessed_tokens += len(chunk.guesses)
            self.totals.accepted_tokens += len(ids) - 1
        event = Event(ids=ids)
        if sequence.generated == len(request.generated) + len(ids):  # its first event
            self.totals.prompt_tokens += len(request.prompt)
            event["cached_tokens"] = min(sequence.cached_tokens, len(request.prompt))
            event["queue_seconds"] = (sequence.admitted or sequence.arrived) - sequence.arrived
            if request.score_prompt:
                event["prompt_logprobs"] = sequence.prompt_logprobs
        if request.logprobs is not None:
            event["logprobs"] = result.logprobs[: len(ids)]
        if finish := sequence.finish_reason:
            event["finish"] = finish
        return event
