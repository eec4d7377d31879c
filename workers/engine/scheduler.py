"""Decides what each step computes, and takes in its results. `RunQueue` decides which sequences run at all."""

from collections.abc import Callable, Container
from itertools import chain

from workers.engine.fair_share import FairShare
from workers.engine.kv_cache import KVCache
from workers.engine.ngram import SEARCHED, count_right, draft
from workers.engine.run_queue import RunQueue, StepLimits
from workers.engine.sequence import Chunk, Sequence
from workers.engine.speculation import Speculator
from workers.engine.step import Result, Step
from workers.protocol.messages import Event, Stats

MAX_SCORED = 256  # prompt positions scored in one step; each costs a whole row of logits
TOO_LARGE = "The worker ran out of memory on this request, even alone. Shorten it, or give the worker more room."

Events = list[tuple[Sequence, Event]]


class Scheduler:
    """A worker's sequences, and the steps that take them to their ends. One thread owns it."""

    def __init__(
        self,
        cache: KVCache,
        max_batch: int,
        step_tokens: int,
        stages: int = 1,
        draft_budget: int = 0,
        fewest_drafts: int = 1,
        speculator: Speculator | None = None,
    ) -> None:
        self.cache = cache
        self.max_batch = max_batch
        self.step_tokens = step_tokens
        self.stages = stages  # how many batches are in flight at once
        self.draft_budget = draft_budget  # a step with fewer rows is filled up with drafts
        self.fewest_drafts = fewest_drafts  # of those that are copied from the text
        self.speculator = speculator or Speculator()
        self.limits = StepLimits(max_batch, step_tokens)
        self.shares = FairShare()
        self.is_loading: Callable[[Sequence], bool] = lambda sequence: False  # its pages are on their way from disk
        self._totals = Stats(seats=max_batch)
        self._queue = RunQueue(cache, step_tokens, self.limits, self.shares, self._totals)
        self.running, self.waiting = self._queue.running, self._queue.waiting
        self._suspects: list[Sequence] = []  # may have killed workers, so each runs alone until it has a new token
        self._computing: set[bytes] = set()  # hashes of the pages that batches in flight are filling

    def stats(self) -> Stats:
        now = {"running": len(self.running), "waiting": len(self.waiting), "kv_usage": self.cache.usage}
        return self._totals.model_copy(update=now)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        if sequence.request.alone:
            self._suspects.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence. One in flight keeps its pages until its step is over."""
        sequence.finished = True
        self._acquit(sequence)
        if not sequence.in_flight:
            self._queue.remove(sequence)
            self.speculator.forget(sequence)

    def schedule(self) -> list[Chunk]:
        """The next batch: one token of each decoding sequence, and prompt chunks in what is left of the budget."""
        if self._suspects:
            return self._schedule_alone(self._suspects[0])
        self._queue.rebalance()
        batch: list[Chunk] = []
        paused = self.waiting.paused(self.running)
        self._fill(batch, paused)
        if paused and all(chunk.sequence.decoding for chunk in batch):
            self._fill(batch, paused=())  # the prompt that they would pause for is waiting for their slots or pages
        if batch:
            self._add_drafts(batch)
            self.speculator.begin_step()
        return batch

    def schedule_after(self, batch: list[Chunk]) -> list[Chunk]:
        """The step after `batch`, to be queued while that one still runs; or none, if it depends on that one's results.

        Each sequence goes on by one token, and one that turns out to have stopped wastes its row. New prompts follow.
        """
        if self._suspects or len(batch) != len(self.running):
            return []
        if (admits := self._queue.has_newcomer()) and self.shares.contended:
            return []  # another tenant's sequence may have to make way, which none can while it is in flight
        spare = self._spare_rows(batch) if self.draft_budget > len(batch) else 0
        if spare > 0 and self.speculator.would_guess(self._copies(batch, spare), len(batch), spare):
            return []  # checking those is worth more
        following, page_size = [], self.cache.page_size
        for row, chunk in enumerate(batch):
            sequence = chunk.sequence
            if not chunk.samples or chunk.scores or chunk.drafts:
                return []  # its row is not sure to give exactly one token
            if (length := len(sequence.tokens)) + 1 < sequence.longest and not sequence.finished:
                if length % page_size == 0 and not self.cache.grow(sequence, length + 1):
                    return []
                following.append(Chunk(sequence, 1, (), row))
        for chunk in following:
            self._send(chunk)
        if admits and following:
            self._fill(following, paused=())
        return following

    def to_step(self, batch: list[Chunk]) -> Step:
        """The batch as plain data for the runner, which must be given every such step, in order."""
        page_size = self.cache.page_size
        entries = [chunk.send(page_size) for chunk in batch]
        self.cache.plan(batch, entries, chain(self.running, *self.waiting.lines.values()))
        released, self._queue.released = self._queue.released, []
        follows = [chunk.follows for chunk in batch if chunk.follows is not None]  # these come first
        token_ids: list[int] = []
        rows, first = list(range(len(follows))), len(follows)
        for chunk, entry in zip(batch[first:], entries[first:], strict=True):
            rows += [first + len(token_ids) + position - chunk.start for position in entry.logit_positions]
            token_ids += chunk.token_ids
        return Step(entries, token_ids, rows, follows, released)

    def complete(self, batch: list[Chunk], results: list[Result]) -> Events:
        """Take in a step's results, and return what there is to tell each client."""
        self.limits.relax()
        events, generated = [], 0
        for chunk, result in zip(batch, results, strict=True):
            sequence = chunk.sequence
            del sequence.in_flight[0]
            if chunk.fills:
                self._computing.difference_update(chunk.fills)
            if not sequence.finished and (event := self._advance(chunk, result)):
                events.append((sequence, event))
                generated += len(event.get("ids", ()))
                sequence.finished = "finish" in event or "error" in event
                if self._suspects:
                    self._acquit(sequence)
            if sequence.finished:
                self.remove(sequence)
        self.speculator.end_step(batch, generated, self.draft_budget)
        self._totals.steps += 1
        self._totals.generation_tokens += generated
        return events

    def out_of_memory(self) -> Events:
        """What was in flight did not fit, and has stopped. All sequences start again, from their cached pages."""
        self._totals.out_of_memory += 1
        self._computing.clear()
        lost = [sequence.in_flight[0] for sequence in self.running if sequence.in_flight]
        for sequence in self.running[::-1]:
            sequence.in_flight.clear()
            if sequence.finished:
                self.remove(sequence)
            else:
                self._queue.preempt(sequence)
        tokens = _tokens(lost)
        if len(lost) != 1 or (tokens > 1 and self.limits.tokens > 1):  # an image may be as large under any limit
            self.limits.shrink(len(lost), tokens)
            return []
        self.limits.restore()
        self.remove(lost[0].sequence)
        return [(lost[0].sequence, Event(error=TOO_LARGE))]

    # Filling a batch

    def _fill(self, batch: list[Chunk], paused: Container[str]) -> None:
        """Decoding sequences go first, oldest first. Those of the `paused` tenants sit the step out."""
        most = -(-min(self.limits.sequences, len(self.running) + len(self.waiting)) // self.stages)
        free = [each for each in self.running if not each.in_flight and each.tenant not in paused]
        readers = sorted((each for each in free if not each.decoding), key=self._served)
        admits = True
        for sequence in free:
            if sequence.decoding:  # unless an older one has just taken its pages
                if len(batch) >= most or not (admits := self._queue.make_room(sequence, 1)):
                    break  # younger sequences must not take the pages that it is waiting for
                batch.append(self._send(Chunk(sequence, 1)))

        # Then prompts, begun or waiting, from the tenant that has been served least.
        budget, scorable = max(1, self.limits.tokens - len(batch)), MAX_SCORED
        while budget > 0 and len(batch) < most:
            first = self.waiting.first() if admits else None
            if first and (not readers or self._served(first) < self._served(readers[0])):
                admits = first.tenant not in paused and self._queue.admit(first)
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
            self._queue.admit_as_oldest(sequence)
        chunk = self._read(sequence, self.limits.tokens, MAX_SCORED)
        return [chunk] if chunk else []

    def _read(self, sequence: Sequence, budget: int, scorable: int) -> Chunk | None:
        """The next piece of its prompt: none if there is no room, or if that page is being computed or loaded."""
        cached = self.cache.adopt(sequence)
        if not sequence.preempted:  # finding its own pages again saves the client nothing
            sequence.cached_tokens += cached
            self._totals.prefix_hits += cached
        if self.is_loading(sequence):
            return None
        count = sequence.next_chunk(min(budget, scorable) if sequence.unscored else budget)
        if not count or self.cache.next_hash(sequence) in self._computing:
            return None
        return self._send(Chunk(sequence, count)) if self._queue.make_room(sequence, count) else None

    def _add_drafts(self, batch: list[Chunk]) -> None:
        if (spare := self._spare_rows(batch)) <= 0:
            return
        chosen = self.speculator.choose(self._copies(batch, spare), _tokens(batch), spare)
        for index, chunk in enumerate(batch):
            sequence = chunk.sequence
            if (drafts := chosen.get(sequence)) and self.cache.grow_for_drafts(sequence, chunk.stop, len(drafts)):
                batch[index] = sequence.in_flight[0] = Chunk(sequence, 1, drafts)
                batch[index].fills = chunk.fills

    def _copies(self, batch: list[Chunk], spare: int) -> dict[Sequence, list[int]]:
        """Each decoding sequence's n-gram draft, which is often empty."""
        decoding = (chunk.sequence for chunk in batch if chunk.sequence.decoding)
        found = {sequence: draft(sequence, spare, SEARCHED // len(batch)) for sequence in decoding}
        return {sequence: drafts if len(drafts) >= self.fewest_drafts else [] for sequence, drafts in found.items()}

    def _spare_rows(self, batch: list[Chunk]) -> int:
        return min(self.draft_budget, self.limits.tokens) - _tokens(batch)

    def _send(self, chunk: Chunk) -> Chunk:
        sequence = chunk.sequence
        sequence.in_flight.append(chunk)
        self.shares.charge(sequence.tenant, sequence.weight, chunk.size)
        if chunk.follows is None:  # or its token, which the hash needs, is not known yet
            chunk.fills = list(self.cache.filled(sequence, chunk.start, chunk.stop))
            self._computing.update(chunk.fills)
        return chunk

    def _served(self, sequence: Sequence) -> float:
        return self.shares.served[sequence.tenant]

    # After a step

    def _advance(self, chunk: Chunk, result: Result) -> Event | None:
        """Add a result to its sequence. Returns what to tell the client, if anything."""
        sequence = chunk.sequence
        if result.error is not None:
            return Event(error=result.error)
        if chunk.scores:
            sequence.prompt_logprobs += result.prompt_logprobs
        if chunk.stop < (length := len(sequence.tokens)):
            self.cache.advance(sequence, chunk.stop)
            return None
        ids = result.ids
        if chunk.drafts:
            ids = ids[: (right := count_right(chunk.drafts, ids, sequence.stop_ids)) + 1]
            self.shares.charge(sequence.tenant, sequence.weight, right)
            self._totals.guessed_tokens += len(chunk.drafts)
            self._totals.accepted_tokens += right
            if self.speculator.is_models(sequence):
                self._totals.model_guessed_tokens += len(chunk.drafts)
                self._totals.model_accepted_tokens += right
        self.speculator.learn(sequence, ids)
        sequence.tokens += ids
        self.cache.advance(sequence, len(sequence.tokens) - 1 if ids else length)
        event: Event = {"ids": ids}
        if length == sequence.first_length:  # its first event
            self._totals.prompt_tokens += sequence.prompt_length
            event["cached_tokens"] = min(sequence.cached_tokens, sequence.prompt_length)
            event["queue_seconds"] = (sequence.admitted or sequence.arrived) - sequence.arrived
            if sequence.score_prompt:
                event["prompt_logprobs"] = sequence.prompt_logprobs
        if sequence.wants_logprobs:
            event["logprobs"] = list(result.logprobs[: len(ids)])
        if finish := sequence.finish_reason:
            event["finish"] = finish
        return event

    def _acquit(self, sequence: Sequence) -> None:
        if sequence in self._suspects:
            self._suspects.remove(sequence)


def _tokens(batch: list[Chunk]) -> int:
    return sum(chunk.size for chunk in batch)
