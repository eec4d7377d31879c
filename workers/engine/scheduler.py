"""Decides what each step computes.

The oldest running sequence can take pages from any other, and the cache holds at least one sequence of full length.
So the oldest always gets to its end, and every sequence becomes the oldest unless it ends first.
"""

import time

from workers.engine.cache import KVCache
from workers.engine.limits import TOO_LARGE, Limits
from workers.engine.lookup import count_right, guess
from workers.engine.sequence import Chunk, Result, Sequence
from workers.engine.shares import Queue, Shares, displaced_by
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
        self.free_rows = free_rows  # a step with fewer rows is filled up with guesses
        self.fewest_guesses = fewest_guesses
        self.limits = Limits(max_batch, step_tokens)
        self.shares = Shares()
        self.running: list[Sequence] = []  # oldest first
        self.waiting = Queue(self.shares)
        self._suspects: list[Sequence] = []  # each runs alone, until it has a new token
        self._computing: set[bytes] = set()  # hashes of the pages that batches in flight are filling
        self._totals = Stats(seats=max_batch)

    def stats(self) -> Stats:
        usage = 1 - self.cache.pool.free / self.cache.pool.size
        now = {"running": len(self.running), "waiting": len(self.waiting), "kv_usage": usage}
        return self._totals.model_copy(update=now)

    def add(self, sequence: Sequence) -> None:
        self.shares.join(sequence.request.tenant, self.waiting.lines)
        self.waiting.add(sequence)
        if sequence.request.alone:
            self._suspects.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence. One in flight keeps its pages until its step is over."""
        sequence.finished = True
        if sequence in self._suspects:
            self._suspects.remove(sequence)
        if sequence in self.running and not sequence.in_flight:
            self.running.remove(sequence)
            self.cache.release(sequence)
        elif sequence in self.waiting.lines.get(sequence.request.tenant, ()):
            self.waiting.remove(sequence)
        else:
            return
        self.shares.leave(sequence.request.tenant)

    def schedule(self) -> list[Chunk]:
        """The next batch: one token of each decoding sequence, and prompt chunks in what is left of the budget."""
        if self._suspects:
            return self._schedule_alone(self._suspects[0])
        if not self.shares.contended:
            return self._fill(resting=set())
        self._make_way()
        resting = self._resting()
        return self._fill(resting) or (self._fill(set()) if resting else [])

    def schedule_after(self, batch: list[Chunk]) -> list[Chunk]:
        """The step after `batch`, to be queued while that one still runs; or none, unless it is sure to be plain.

        A sequence that turns out to have stopped wastes its row.
        """
        if len(batch) != len(self.running) or self._suspects:
            return []
        if (first := self.waiting.first()) and (len(batch) < self.limits.seats or self._displaced_by(first)):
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
            if len(guess(sequence, self._spare_rows(batch))) >= self.fewest_guesses:  # checking these is worth more
                return []
        following = [
            Chunk(chunk.sequence, 1, follows=row)
            for row, chunk in enumerate(batch)
            if chunk.sequence.generated + 1 < chunk.sequence.request.max_tokens
        ]
        if not all(self.cache.grow(chunk.sequence, chunk.stop) for chunk in following):
            return []
        for chunk in following:
            self._send(chunk)
        return following

    def complete(self, batch: list[Chunk], results: list[Result]) -> list[tuple[Sequence, Event]]:
        """Take in a step's results, and return what there is to tell each client."""
        self._totals.steps += 1
        self.limits.relax()
        events = []
        for chunk, result in zip(batch, results, strict=True):
            sequence = chunk.sequence
            sequence.in_flight -= 1
            self._computing.difference_update(chunk.fills)
            if not sequence.finished and (event := self._advance(chunk, result)):
                events.append((sequence, event))
                sequence.finished = "finish" in event or "error" in event
                if sequence in self._suspects:
                    self._suspects.remove(sequence)
            if sequence.finished:
                self.remove(sequence)
        return events

    def out_of_memory(self, batch: list[Chunk]) -> list[tuple[Sequence, Event]]:
        """`batch` did not fit, and no other is still running. All sequences start again, from their cached pages."""
        self._totals.out_of_memory += 1
        self._computing.clear()
        for sequence in self.running[::-1]:
            sequence.in_flight = 0
            if sequence.finished:
                self.remove(sequence)
            else:
                self._preempt(sequence)
        if (tokens := _tokens(batch)) > 1:
            self.limits.shrink(len(batch), tokens)
            return []
        self.limits.restore()
        self.remove(batch[0].sequence)
        return [(batch[0].sequence, Event(error=TOO_LARGE))]

    def _fill(self, resting: set[str]) -> list[Chunk]:
        seats = -(-min(self.limits.seats, len(self.running) + len(self.waiting)) // self.stages)
        free = [each for each in self.running if not each.in_flight and each.request.tenant not in resting]
        readers = sorted((each for each in free if not _is_decoding(each)), key=self._served)
        batch: list[Chunk] = []
        admits = True
        for sequence in filter(_is_decoding, free):  # lazily, since one that is preempted has stopped decoding
            if len(batch) == seats or not (admits := self._make_room(sequence, 1)):
                break  # younger sequences must not take the pages that it is waiting for
            batch.append(self._send(Chunk(sequence, 1)))

        budget, scorable = max(1, self.limits.tokens - len(batch)), MAX_SCORED
        while budget and len(batch) < seats:
            first = self.waiting.first() if admits else None
            if first and (not readers or self._served(first) < self._served(readers[0])):
                if not (admits := first.request.tenant not in resting and self._admit(first)):
                    continue
                sequence = first
            elif not readers:
                break
            elif (sequence := readers.pop(0)) not in self.running:
                continue
            if chunk := self._read(sequence, min(budget, scorable) if sequence.unscored else budget):
                batch.append(chunk)
                budget -= chunk.stop - chunk.start
                scorable -= len(chunk.scores)
        return self._add_guesses(batch)

    def _schedule_alone(self, sequence: Sequence) -> list[Chunk]:
        if any(each.in_flight for each in self.running):
            return []
        if sequence not in self.running:
            while not self._admit(sequence):
                self._preempt(self.running[-1])
            self.running.insert(0, self.running.pop())
        chunk = self._read(sequence, min(self.limits.tokens, MAX_SCORED) if sequence.unscored else self.limits.tokens)
        return [chunk] if chunk else []

    def _make_way(self) -> None:
        """A tenant that has less than its share doesn't wait for another's answers to end."""
        first = self.waiting.first()
        while first and not self._fits(first) and (other := self._displaced_by(first)) and not other.in_flight:
            self._preempt(other)

    def _resting(self) -> set[str]:
        """When the turn is a prompt's whose tenant has no backlog, those that have one sit the step out."""
        readers = {each.request.tenant for each in self.running if not _is_decoding(each)} | set(self.waiting.lines)
        backlogged = {tenant for tenant, line in self.waiting.lines.items() if len(line) > 1}
        return backlogged if backlogged and min(readers, key=self.waiting.rank) not in backlogged else set()

    def _served(self, sequence: Sequence) -> float:
        return self.shares.served[sequence.request.tenant]

    def _displaced_by(self, sequence: Sequence) -> Sequence | None:
        if not self.shares.contended:
            return None
        pages = self.cache.shortfall(sequence, self.step_tokens)
        return displaced_by(sequence, pages, self.running, self.limits.seats, self.cache.pool.size)

    def _send(self, chunk: Chunk) -> Chunk:
        sequence = chunk.sequence
        sequence.in_flight += 1
        self.shares.charge(sequence.request.tenant, sequence.request.weight, chunk.stop - chunk.start)
        if chunk.follows is None:  # or its token, which the hash needs, is not known yet
            chunk.fills = list(self.cache.filled(sequence, chunk.start, chunk.stop))
            self._computing.update(chunk.fills)
        return chunk

    def _spare_rows(self, batch: list[Chunk]) -> int:
        return min(self.free_rows, self.limits.tokens) - _tokens(batch)

    def _add_guesses(self, batch: list[Chunk]) -> list[Chunk]:
        spare = self._spare_rows(batch)
        for index, chunk in enumerate(batch if spare > 0 else []):
            sequence = chunk.sequence
            guesses = guess(sequence, spare) if _is_decoding(sequence) else []
            if len(guesses) >= self.fewest_guesses and self.cache.grow(sequence, chunk.stop + len(guesses)):
                batch[index] = Chunk(sequence, 1, guesses)
                batch[index].fills = chunk.fills
                spare -= len(guesses)
        return batch

    def _fits(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence has a seat, and room for its prompt beside the prompts already begun."""
        if len(self.running) >= self.limits.seats:
            return False
        self.cache.adopt(sequence)
        needed = sum(self.cache.shortfall(each, self.step_tokens) for each in (*self.running, sequence))
        fits = needed <= self.cache.pool.free
        self.cache.release(sequence)
        return fits

    def _admit(self, sequence: Sequence) -> bool:
        if not self._fits(sequence):
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        if sequence.admitted is None:
            sequence.admitted = time.monotonic()
            self._totals.prefix_queries += len(sequence.tokens)
        return True

    def _read(self, sequence: Sequence, budget: int) -> Chunk | None:
        """The next piece of its prompt: none if the next step can have that for free."""
        self._count_hit(sequence, self.cache.adopt(sequence))
        count = min(budget, len(sequence.tokens) - sequence.computed)
        if not count or self.cache.next_hash(sequence) in self._computing or not self._make_room(sequence, count):
            return None
        return self._send(Chunk(sequence, count))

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
            self._preempt(youngest)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.waiting.add(sequence, in_front=True)
        self.cache.release(sequence)
        sequence.preempted = True
        self._totals.preemptions += 1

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


def _tokens(batch: list[Chunk]) -> int:
    return sum(chunk.stop - chunk.start for chunk in batch)


def _is_decoding(sequence: Sequence) -> bool:
    return sequence.generated > 0 and sequence.computed == len(sequence.tokens) - 1


def _finish(sequence: Sequence) -> Finish | None:
    if sequence.generated and sequence.tokens[-1] in sequence.request.stop_ids:
        return "stop"
    return "length" if sequence.generated >= sequence.request.max_tokens else None
