"""A scheduler, stepped by hand, around a model that checks the cache.

The model here writes into each KV slot the whole prefix that led to it, and checks every slot that attention would
read. So a page that is shared wrongly, freed early or overwritten is caught at the step where it happens.
"""

import zlib
from collections import Counter, deque

from workers.engine.cache import KVCache
from workers.engine.pages import SPARE_PAGE
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Result, Sequence
from workers.protocol.messages import GenerateRequest, merge

STOP = 2


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 11 // 5  # mostly 0 and 1, so that prefixes often coincide


def answer(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_ids:
            break
    return tokens[len(request.prompt) :]


class Bench:
    def __init__(
        self,
        pages,
        page_size=4,
        window=None,
        max_batch=8,
        step_tokens=64,
        stages=1,
        share=True,
        free_rows=0,
        ahead=False,
    ):
        self.cache = KVCache(pages, page_size, window, share)
        self.scheduler = Scheduler(self.cache, max_batch, step_tokens, stages, free_rows)
        self.ahead = ahead and stages == 1
        self.slots = {}
        self.events = {}
        self.in_flight = deque()
        self.computed = Counter()  # tokens, by tenant
        self.fits = lambda batch: True

    def add(self, prompt, max_tokens, **fields):
        sequence = Sequence(GenerateRequest(prompt=prompt, max_tokens=max_tokens, **fields))
        self.events[sequence] = {}
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        while len(self.in_flight) < self.scheduler.stages and (batch := self.scheduler.schedule()):
            tokens = sum(chunk.size for chunk in batch)
            suspects = [each for each in batch if each.sequence.request.alone and not each.sequence.generated]
            assert not suspects or (len(batch) == 1 and not self.in_flight)
            assert tokens <= max(self.scheduler.step_tokens, self.scheduler.max_batch)
            self.in_flight.append(batch)
        if self.ahead and len(self.in_flight) == 1 and (batch := self.scheduler.schedule_after(self.in_flight[0])):
            assert all(self.in_flight[0][chunk.follows].sequence is chunk.sequence for chunk in batch)
            self.in_flight.append(batch)
        self.check_pages()
        if not self.in_flight:
            assert not self.scheduler.running and not self.scheduler.waiting, "stalled with work left"
            return False
        batch = self.in_flight.popleft()
        results = [self.compute(chunk) for chunk in batch]
        if self.fits(batch):
            events = self.scheduler.complete(batch, results)
        else:
            self.in_flight.clear()
            events = self.scheduler.out_of_memory()
        for sequence, event in events:
            assert "finish" not in self.events[sequence]
            merge(self.events[sequence], event)
        return True

    def drain(self):
        for _ in range(20_000):
            if not self.step():
                return
        raise AssertionError("never finished")

    def compute(self, chunk):
        sequence, size = chunk.sequence, self.cache.page_size
        self.computed[sequence.request.tenant] += chunk.size
        tokens = sequence.tokens + chunk.guesses
        salt = sequence.request.cache_salt
        for position in range(max(0, chunk.start - (self.cache.window or 10**9) + 1), chunk.stop):
            page = sequence.pages[position // size]
            assert page != SPARE_PAGE
            if position >= chunk.start:
                assert self.cache.pool.holders[page] == 1, "wrote to a shared page"
                self.slots[page, position % size] = (salt, tokens[: position + 1])
            assert self.slots[page, position % size] == (salt, tokens[: position + 1])
        ids = [next_token(chunk.history(at)) for at in chunk.logit_positions if at not in chunk.scores]
        return Result(ids, prompt_logprobs=[(position, []) for position in chunk.scores])

    def check_pages(self):
        pool = self.cache.pool
        held = Counter(page for each in self.events for page in each.pages if page != SPARE_PAGE)
        assert held == {page: count for page, count in enumerate(pool.holders) if count}
        assert len(held) + pool.free == pool.size
        assert len(self.scheduler.running) <= self.scheduler.max_batch
