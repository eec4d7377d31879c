"""Decides what each step computes, and takes in its results. `Seating` decides which sequences run at all."""

from collections.abc import Container

from workers.engine.cache import KVCache
from workers.engine.limits import TOO_LARGE, Limits
from workers.engine.lookup import count_right, guess
from workers.engine.seating import Seating
from workers.engine.sequence import Chunk, Result, Sequence
from workers.engine.shares import Shares
from workers.engine.tally import Tally
from workers.protocol.messages import Event, Stats

MAX_SCORED = 256  # prompt positions scored in one step; each costs a whole row of logits

Events = list[tuple[Sequence, Event]]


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
        self._tally = Tally(max_batch)
        self._seating = Seating(cache, step_tokens, self.limits, self.shares, self._tally)
        self.running, self.waiting = self._seating.running, self._seating.waiting
        self._suspects: list[Sequence] = []  # may have killed workers, so each runs alone until it has a new token
        self._computing: set[bytes] = set()  # hashes of the pages that batches in flight are filling

    def stats(self) -> Stats:
        usage = 1 - self.cache.pool.free / self.cache.pool.size
        now = {"running": len(self.running), "waiting": len(self.waiting), "kv_usage": usage}
        return self._tally.totals.model_copy(update=now)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        if sequence.request.alone:
            self._suspects.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence. One in flight keeps its pages until its step is over."""
        sequence.finished = True
        self._acquit(sequence)
        if not sequence.in_flight:
            self._seating.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """The next batch: one token of each decoding sequence, and prompt chunks in what is left of the budget."""
        if self._suspects:
            return self._schedule_alone(self._suspects[0])
        self._seating.rebalance()
        batch: list[Chunk] = []
        resting = self.waiting.resting(self.running)
        self._fill(batch, resting)
        if resting and all(chunk.sequence.decoding for chunk in batch):
            self._fill(batch, resting=())  # the prompt that they would rest for is waiting for their seats or pages
        self._add_guesses(batch)
        return batch

    def schedule_after(self, batch: list[Chunk]) -> list[Chunk]:
        """The step after `batch`, to be queued while that one still runs; or none, unless it is sure to be plain.

        A sequence that turns out to have stopped wastes its row.
        """
        if self._suspects or len(batch) != len(self.running) or not all(chunk.can_be_followed for chunk in batch):
            return []
        if self._seating.has_newcomer():
            return []
        spare = self._spare_rows(batch)
        if any(len(guess(chunk.sequence, spare)) >= self.fewest_guesses for chunk in batch):
            return []  # checking those is worth more
        following = [
            Chunk(chunk.sequence, 1, follows=row)
            for row, chunk in enumerate(batch)
            if chunk.sequence.generated + 1 < chunk.sequence.request.max_tokens
        ]
        if not all(self.cache.grow(chunk.sequence, chunk.stop) for chunk in following):
            return []
        return [self._send(chunk) for chunk in following]

    def complete(self, batch: list[Chunk], results: list[Result]) -> Events:
        """Take in a step's results, and return what there is to tell each client."""
        self._tally.totals.steps += 1
        self.limits.relax()
        events = []
        for chunk, result in zip(batch, results, strict=True):
            sequence = chunk.sequence
            del sequence.in_flight[0]
            self._computing.difference_update(chunk.fills)
            if not sequence.finished and (event := self._advance(chunk, result)):
                events.append((sequence, event))
                sequence.finished = "finish" in event or "error" in event
                self._acquit(sequence)
            if sequence.finished:
                self.remove(sequence)
        return events

    def out_of_memory(self) -> Events:
        """What was in flight did not fit, and has stopped. All sequences start again, from their cached pages."""
        self._tally.totals.out_of_memory += 1
        self._computing.clear()
        lost = [sequence.in_flight[0] for sequence in self.running if sequence.in_flight]
        for sequence in self.running[::-1]:
            sequence.in_flight.clear()
            if sequence.finished:
                self.remove(sequence)
            else:
                self._seating.preempt(sequence)
        if (tokens := _tokens(lost)) != 1:
            self.limits.shrink(len(lost), tokens)
            return []
        self.limits.restore()
        self.remove(lost[0].sequence)
        return [(lost[0].sequence, Event(error=TOO_LARGE))]

    # Filling a batch

    def _fill(self, batch: list[Chunk], resting: Container[str]) -> None:
        """Decoding sequences go first, oldest first. Those of the `resting` tenants sit the step out."""
        seats = -(-min(self.limits.seats, len(self.running) + len(self.waiting)) // self.stages)
        free = [each for each in self.running if not each.in_flight and each.tenant not in resting]
        readers = sorted((each for each in free if not each.decoding), key=self._served)
        admits = True
        for sequence in free:
            if sequence.decoding:  # unless an older one has just taken its pages
                if len(batch) >= seats or not (admits := self._seating.make_room(sequence, 1)):
                    break  # younger sequences must not take the pages that it is waiting for
                batch.append(self._send(Chunk(sequence, 1)))

        # Then prompts, begun or waiting, from the tenant that has been served least.
        budget, scorable = max(1, self.limits.tokens - len(batch)), MAX_SCORED
        while budget and len(batch) < seats:
            first = self.waiting.first() if admits else None
            if first and (not readers or self._served(first) < self._served(readers[0])):
                admits = first.tenant not in resting and self._seating.admit(first)
                if not admits:
                    continue
                readers.insert(0, first)
            if not readers:
                break
            sequence = readers.pop(0)
            if sequence in self.running and (chunk := self._read(sequence, budget, scorable)):
                batch.append(chunk)
                budget -= chunk.size
                scorable -= len(chunk.scores)

    def _schedule_alone(self, sequence: Sequence) -> list[Chunk]:
        if any(each.in_flight for each in self.running):
            return []
        if sequence not in self.running:
            self._seating.admit_as_oldest(sequence)
        chunk = self._read(sequence, self.limits.tokens, MAX_SCORED)
        return [chunk] if chunk else []

    def _read(self, sequence: Sequence, budget: int, scorable: int) -> Chunk | None:
        """The next piece of its prompt: none if there is no room, or if another sequence is computing that page."""
        self._tally.found_cached(sequence, self.cache.adopt(sequence))
        count = min(budget, len(sequence.tokens) - sequence.computed, scorable if sequence.unscored else budget)
        if not count or self.cache.next_hash(sequence) in self._computing:
            return None
        return self._send(Chunk(sequence, count)) if self._seating.make_room(sequence, count) else None

    def _add_guesses(self, batch: list[Chunk]) -> None:
        spare = self._spare_rows(batch)
        for index, chunk in enumerate(batch if spare > 0 else []):
            sequence = chunk.sequence
            guesses = guess(sequence, spare) if sequence.decoding else []
            if len(guesses) >= self.fewest_guesses and self.cache.grow(sequence, chunk.stop + len(guesses)):
                batch[index] = sequence.in_flight[0] = Chunk(sequence, 1, guesses)
                batch[index].fills = chunk.fills
                spare -= len(guesses)

    def _spare_rows(self, batch: list[Chunk]) -> int:
        return min(self.free_rows, self.limits.tokens) - _tokens(batch)

    def _send(self, chunk: Chunk) -> Chunk:
        sequence = chunk.sequence
        sequence.in_flight.append(chunk)
        self.shares.charge(sequence.tenant, sequence.request.weight, chunk.size)
        if chunk.follows is None:  # or its token, which the hash needs, is not known yet
            chunk.fills = list(self.cache.filled(sequence, chunk.start, chunk.stop))
            self._computing.update(chunk.fills)
        return chunk

    def _served(self, sequence: Sequence) -> float:
        return self.shares.served[sequence.tenant]

    # After a step

    def _advance(self, chunk: Chunk, result: Result) -> Event | None:
        sequence, request = chunk.sequence, chunk.sequence.request
        if result.error is not None:
            return Event(error=result.error)
        sequence.prompt_logprobs += result.prompt_logprobs
        if chunk.stop < len(sequence.tokens):
            self.cache.advance(sequence, chunk.stop)
            return None
        right = count_right(chunk.guesses, result.ids, request.stop_ids)
        self.shares.charge(sequence.tenant, request.weight, right)
        ids = result.ids[: right + 1]
        sequence.tokens += ids
        self.cache.advance(sequence, chunk.stop - len(chunk.guesses) + right)
        return self._tally.event(chunk, result, ids)

    def _acquit(self, sequence: Sequence) -> None:
        if sequence in self._suspects:
            self._suspects.remove(sequence)


def _tokens(batch: list[Chunk]) -> int:
    return sum(chunk.size for chunk in batch)
