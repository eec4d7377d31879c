"""Decides what each step computes.

The oldest sequence always has first claim on pages and tokens, and the cache holds at least one sequence of
full length. So the oldest always advances, and every sequence becomes the oldest in the end.
"""

import time
from collections import deque

from workers.engine.cache import KVCache
from workers.engine.lookup import count_right, guess
from workers.engine.sequence import Chunk, Result, Sequence
from workers.protocol.messages import Event, Finish, Stats

MAX_SCORED = 256  # prompt positions scored in one step; each costs a whole row of logits


class Scheduler:
    def __init__(
        self,
        cache: KVCache,
        max_batch: int,
        step_tokens: int,
        stages: int = 1,
        free_rows: int = 0,
        fewest_guesses: int = 1,
    ) -> None:
        self.cache = cache
        self.max_batch = max_batch
        self.step_tokens = step_tokens
        self.stages = stages  # how many batches are in flight at once
        self.free_rows = min(free_rows, step_tokens)  # a step with fewer rows is filled up with guesses
        self.fewest_guesses = fewest_guesses
        self.running: list[Sequence] = []  # oldest first, and all older than those waiting
        self.waiting: deque[Sequence] = deque()
        self._computing: set[bytes] = set()  # hashes of the pages that batches in flight are filling
        self._totals = Stats()

    def stats(self) -> Stats:
        usage = 1 - self.cache.pool.free / self.cache.pool.size
        now = {"running": len(self.running), "waiting": len(self.waiting), "kv_usage": usage}
        return self._totals.model_copy(update=now)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence. One in flight keeps its pages until its step is over."""
        sequence.finished = True
        if sequence in self.running and not sequence.in_flight:
            self.running.remove(sequence)
            self.cache.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """The next batch: one token of each decoding sequence, and prompt chunks in what is left of the budget."""
        seats = -(-min(self.max_batch, len(self.running) + len(self.waiting)) // self.stages)
        decoding = sum(_is_decoding(sequence) and not sequence.in_flight for sequence in self.running)
        budget, scorable = max(1, self.step_tokens - decoding), MAX_SCORED
        batch: list[Chunk] = []
        index = 0
        while len(batch) < seats and (index < len(self.running) or (budget and self._admit())):
            sequence = self.running[index]
            index += 1
            if sequence.in_flight:
                continue
            if _is_decoding(sequence):
                count = 1
            else:
                count = self._prefill(sequence, min(budget, scorable) if sequence.unscored else budget)
                budget -= count
            if not count:
                continue
            if not self._make_room(sequence, count):
                break  # younger sequences must not take the pages that it is waiting for
            chunk = Chunk(sequence, count)
            scorable -= len(chunk.scores)
            sequence.in_flight += 1
            chunk.fills = list(self.cache.filled(sequence, chunk.start, chunk.stop))
            self._computing.update(chunk.fills)
            batch.append(chunk)
        return self._add_guesses(batch)

    def schedule_after(self, batch: list[Chunk]) -> list[Chunk]:
        """The step after `batch`, to be queued while that one still runs; or none, unless it is sure to be plain.

        A sequence that turns out to have stopped wastes its row.
        """
        if len(batch) != len(self.running) or (self.waiting and len(batch) < self.max_batch):
            return []
        for chunk in batch:
            sequence, sampling = chunk.sequence, chunk.sequence.request.sampling
            reads_history = sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
            if (
                sequence.finished
                or reads_history
                or sequence.constraint
                or not chunk.samples
                or chunk.scores
                or chunk.guesses
            ):
                return []
            if len(guess(sequence, self.free_rows - len(batch))) >= self.fewest_guesses:  # checking these is worth more
                return []
        following = [
            Chunk(chunk.sequence, 1, follows=row)
            for row, chunk in enumerate(batch)
            if chunk.sequence.generated + 1 < chunk.sequence.request.max_tokens
        ]
        if not all(self.cache.grow(chunk.sequence, chunk.stop) for chunk in following):
            return []
        for chunk in following:
            chunk.sequence.in_flight += 1
        return following

    def complete(self, batch: list[Chunk], results: list[Result]) -> list[tuple[Sequence, Event]]:
        """Take in a step's results, and return what there is to tell each client."""
        self._totals.steps += 1
        events = []
        for chunk, result in zip(batch, results, strict=True):
            sequence = chunk.sequence
            sequence.in_flight -= 1
            self._computing.difference_update(chunk.fills)
            if not sequence.finished and (event := self._advance(chunk, result)):
                events.append((sequence, event))
                sequence.finished = "finish" in event or "error" in event
            if sequence.finished:
                self.remove(sequence)
        return events

    def _add_guesses(self, batch: list[Chunk]) -> list[Chunk]:
        spare = self.free_rows - sum(chunk.stop - chunk.start for chunk in batch)
        for index, chunk in enumerate(batch if spare > 0 else []):
            sequence = chunk.sequence
            guesses = guess(sequence, spare) if _is_decoding(sequence) else []
            if len(guesses) >= self.fewest_guesses and self.cache.grow(sequence, chunk.stop + len(guesses)):
                batch[index] = Chunk(sequence, 1, guesses)
                batch[index].fills = chunk.fills
                spare -= len(guesses)
        return batch

    def _admit(self) -> bool:
        """Start the oldest waiting sequence, if its prompt fits beside the prompts already begun."""
        if not self.waiting or len(self.running) >= self.max_batch:
            return False
        sequence = self.waiting[0]
        skipped = self.cache.adopt(sequence)
        needed = sum(self.cache.shortfall(each, self.step_tokens) for each in (*self.running, sequence))
        if needed > self.cache.pool.free:
            self.cache.release(sequence)
            return False
        self.running.append(self.waiting.popleft())
        if sequence.admitted is None:
            sequence.admitted = time.monotonic()
            self._totals.prefix_queries += len(sequence.tokens)
        self._count_hit(sequence, skipped)
        return True

    def _prefill(self, sequence: Sequence, budget: int) -> int:
        """How many of its tokens to compute now: none if the next step can have them for free."""
        self._count_hit(sequence, self.cache.adopt(sequence))
        if self.cache.next_hash(sequence) in self._computing:
            return 0
        return min(budget, len(sequence.tokens) - sequence.computed)

    def _count_hit(self, sequence: Sequence, tokens: int) -> None:
        if not sequence.preempted:  # finding its own pages again saves the client nothing
            sequence.cached_tokens += tokens
            self._totals.prefix_hits += tokens

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Get pages for `count` more tokens, sending the youngest sequences back to be recomputed if need be."""
        while not self.cache.grow(sequence, sequence.computed + count):
            youngest = self.running[-1]
            if youngest is sequence or youngest.in_flight:
                return False
            self.waiting.appendleft(self.running.pop())
            self.cache.release(youngest)
            youngest.preempted = True
            self._totals.preemptions += 1
        return True

    def _advance(self, chunk: Chunk, result: Result) -> Event | None:
        sequence, request = chunk.sequence, chunk.sequence.request
        if result.error is not None:
            return Event(error=result.error)
        sequence.prompt_logprobs += result.prompt_logprobs
        if chunk.stop < len(sequence.tokens):
            self.cache.advance(sequence, chunk.stop)
            return None

        right = count_right(chunk.guesses, result.ids, request.stop_ids)
        self._totals.guessed_tokens += len(chunk.guesses)
        self._totals.accepted_tokens += right
        ids = result.ids[: right + 1]
        event = Event(ids=ids)
        if sequence.generated == len(request.generated):
            self._totals.prompt_tokens += len(request.prompt)
            event["cached_tokens"] = min(sequence.cached_tokens, len(request.prompt))
            event["queue_seconds"] = (sequence.admitted or sequence.arrived) - sequence.arrived
            if request.score_prompt:
                event["prompt_logprobs"] = sequence.prompt_logprobs
        if request.logprobs is not None:
            event["logprobs"] = result.logprobs[: len(ids)]
        sequence.tokens += ids
        self.cache.advance(sequence, chunk.stop - len(chunk.guesses) + right)
        self._totals.generation_tokens += len(ids)
        if finish := _finish(sequence):
            event["finish"] = finish
        return event


def _is_decoding(sequence: Sequence) -> bool:
    return sequence.generated > 0 and sequence.computed == len(sequence.tokens) - 1


def _finish(sequence: Sequence) -> Finish | None:
    if sequence.generated and sequence.tokens[-1] in sequence.request.stop_ids:
        return "stop"
    return "length" if sequence.generated >= sequence.request.max_tokens else None
