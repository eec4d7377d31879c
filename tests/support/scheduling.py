"""A scheduler, stepped by hand, around a model that checks the cache.

The model here writes into each KV slot the whole prefix that led to it, and checks every slot that attention would
read. So a page that is shared wrongly, freed early or overwritten is caught at the step where it happens. So is a
recurrent state that belongs to another prefix.
"""

import pickle
import zlib
from collections import Counter, defaultdict, deque
from itertools import islice

from msgspec.structs import astuple

from workers.engine.hybrid_cache import HybridCache
from workers.engine.kv_cache import SPARE_PAGE, KVCache
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence
from workers.engine.step import Result, Runner
from workers.engine.windowed_cache import WindowedCache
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


class CheckingModel(Runner):
    """It knows only what steps tell it."""

    def __init__(self, cache, seats):
        super().__init__()
        self.seats = seats
        self.states = {}
        self.cache = cache
        self.written = {}
        self.numbers = {}  # for each prefix, by the number of the one before it and its last token
        self.tables = defaultdict(list)
        self.computed = Counter()
        self.latest = []

    def launch(self, step, work):
        followed = [self.latest[row].ids for row in step.follows]
        ids = iter([token for each in followed for token in each] + step.token_ids)
        self.latest = results = [self.compute(slot, entry, ids) for slot, entry in work]
        return lambda: results

    def numbered(self, salt, tokens):
        """A number for each prefix, which only an equal one has. Comparing whole prefixes would take quadratic time."""
        numbers, last = self.numbers, (salt,)
        return [last := numbers.setdefault((last, token), len(numbers)) for token in tokens]

    def compute(self, slot, entry, ids):
        (start, stop, new_pages, number, first_page), size = astuple(entry.span)[:5], self.cache.page_size
        pages, salt = self.tables[number], slot.request.cache_salt
        pages[first_page:] = new_pages
        self.computed[slot.request.tenant] += stop - start
        tokens = slot.tokens[:start] + list(islice(ids, stop - start))
        prefixes = self.numbered(salt, tokens)
        for position in range(max(0, start - (self.cache.window or 10**9) + 1), stop):
            page = pages[position // size]
            assert page != SPARE_PAGE
            if position >= start:
                assert self.cache.pool.holders[page] == 1, "wrote to a shared page"
                self.written[page, position % size] = prefixes[position]
            assert self.written[page, position % size] == prefixes[position]
        if isinstance(self.cache, WindowedCache):
            (own := self.tables["window", number])[first_page:] = entry.span.window_pages
            for position in range(max(0, start - self.cache.reach + 1), stop):
                page = own[position // size]
                assert page != SPARE_PAGE and self.cache.window_pool.holders[page]
                if position >= start:
                    assert self.cache.window_pool.holders[page] == 1, "wrote to a shared page"
                    self.written["window", page, position % size] = prefixes[position]
                assert self.written["window", page, position % size] == prefixes[position]
        if isinstance(self.cache, HybridCache):
            source, saves = entry.span.states(0)
            assert self.states.get(source, (salt, [])) == (salt, tokens[:start]) and saves[-1][0] == stop
            self.states |= {slot: (salt, tokens[:length]) for length, slot in saves}
            assert 0 not in self.states and max(self.states) <= self.seats + self.cache.snapshots.size
        sampled = [next_token(tokens[: at + 1]) for at in entry.sampled]
        return Result(sampled, prompt_logprobs=[(position, []) for position in entry.scored])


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
        draft_budget=0,
        ahead=False,
        snapshots=None,
        window_pages=None,
    ):
        self.cache = KVCache(pages, page_size, window, share)
        if snapshots is not None:
            self.cache = HybridCache(pages, max_batch, snapshots, page_size)
        if window_pages:
            self.cache = WindowedCache(pages, window_pages, window, page_size)
        self.scheduler = Scheduler(self.cache, max_batch, step_tokens, stages, draft_budget)
        self.ahead = ahead and stages == 1
        self.model = CheckingModel(self.cache, max_batch)
        self.events = {}
        self.in_flight = deque()
        self.waits = {}  # for each batch in flight, by its first chunk
        self.computed = self.model.computed  # tokens, by tenant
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
            self.start(batch)
        if self.ahead and len(self.in_flight) == 1 and (batch := self.scheduler.schedule_after(self.in_flight[0])):
            assert all(
                self.in_flight[0][chunk.follows].sequence is chunk.sequence
                for chunk in batch
                if chunk.follows is not None
            )
            self.start(batch)
        self.check_pages()
        if not self.in_flight:
            assert not self.scheduler.running and not self.scheduler.waiting, "stalled with work left"
            self.model.start(self.scheduler.to_step([]))
            assert not self.model.slots and self.cache.usage == 0
            assert not isinstance(self.cache, HybridCache) or not any(self.cache.snapshots.holders)
            return False
        batch = self.in_flight.popleft()
        results = self.waits.pop(batch[0])()
        if self.fits(batch):
            events = self.scheduler.complete(batch, results)
        else:
            self.in_flight.clear()
            events = self.scheduler.out_of_memory()
        for sequence, event in events:
            assert "finish" not in self.events[sequence]
            merge(self.events[sequence], event)
        return True

    def start(self, batch):
        """The model gets a copy of the step, as one in another process would."""
        self.waits[batch[0]] = self.model.start(pickle.loads(pickle.dumps(self.scheduler.to_step(batch))))
        self.in_flight.append(batch)

    def drain(self):
        for _ in range(20_000):
            if not self.step():
                return
        raise AssertionError("never finished")

    def check_pages(self):
        pool = self.cache.pool
        held = Counter(page for each in self.events for page in each.pages if page != SPARE_PAGE)
        assert held == {page: count for page, count in enumerate(pool.holders) if count}
        assert len(held) + pool.free == pool.size
        slots = [each.slot for each in self.scheduler.running]
        assert len(set(slots)) == len(slots) and set(slots) <= set(range(self.scheduler.max_batch))
