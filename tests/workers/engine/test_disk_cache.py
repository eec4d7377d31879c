"""The cache on disk, under a real engine and a model that checks every slot and state that it would read."""

import random
import threading
from array import array

import pytest

from tests.support.engines import request, run
from tests.support.scheduling import CheckingModel, answer
from workers.engine.disk import loading, saving
from workers.engine.disk.folder import Folder
from workers.engine.hybrid_cache import HybridCache
from workers.engine.kv_cache import KVCache
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence
from workers.engine.windowed_cache import WindowedCache

PAGE, SEATS = 4, 3
CACHES = {
    "plain": lambda: KVCache(32, PAGE),
    "all windowed": lambda: KVCache(32, PAGE, window=10),
    "partly windowed": lambda: WindowedCache(32, 20, 10, PAGE),
    "hybrid": lambda: HybridCache(32, SEATS, 8, PAGE),
}
NUMBERS, STATES = {}, []  # what all the models call each prefix
every_cache = pytest.mark.parametrize("kind", CACHES)


class Numbers:
    """The checking model's pools, as bytes."""

    on_cpu = True

    def __init__(self, model):
        self.model = model
        self.sizes = {kind: 8 if kind == "states" else 8 * PAGE for kind in model.cache.pools}

    def slots(self, kind, pages):
        return [(*(["window"] * (kind == "window")), page, slot) for page in pages for slot in range(PAGE)]

    def read(self, kind, pages):
        if kind == "states":
            STATES.extend(self.model.states[SEATS + page] for page in pages)
            numbers = range(len(STATES) - len(pages), len(STATES))
        else:
            numbers = [self.model.written[slot] for slot in self.slots(kind, pages)]
        return lambda: memoryview(array("q", numbers).tobytes())

    def write(self, kind, pages, data):
        if kind == "states":
            self.model.states |= {SEATS + page: STATES[at] for page, at in zip(pages, data.cast("q"), strict=True)}
        else:
            self.model.written |= dict(zip(self.slots(kind, pages), data.cast("q"), strict=True))


def start(path, kind="plain", limit=2**20, ahead=False, drafts=0):
    model = CheckingModel(cache := CACHES[kind](), SEATS)
    model.numbers = NUMBERS
    engine = Engine(Scheduler(cache, SEATS, 16, draft_budget=drafts), model, ahead)
    engine.keep_on_disk(Numbers(model), Folder(str(path), limit, b"a model"))
    return engine


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 200), k=length)


def cached(engine, tokens, **fields):
    (event,) = run(engine, asked := request(tokens, 6, **fields))
    assert event["ids"] == answer(asked)
    return event["cached_tokens"]


@every_cache
def test_a_prompt_and_its_answer_come_back_after_a_restart(tmp_path, kind):
    assert cached(start(tmp_path, kind), prompt(81)) == 0
    engine = start(tmp_path, kind)
    assert cached(engine, prompt(81) + answer(request(prompt(81), 6))) == 84
    assert sum(engine.runner.computed.values()) == 3 + 5
    assert engine.stats.kv_dir_loaded_tokens == (12 if kind == "all windowed" else 84)
    assert cached(start(tmp_path, kind), prompt(81)[:76] + prompt(9, 1)) >= 72
    assert cached(start(tmp_path, kind), prompt(81), cache_salt="another key") == 0


@every_cache
def test_pages_are_saved_before_they_are_overwritten(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(saving, "SHARE", 0)  # and the engine is never idle between these
    engine = start(tmp_path, kind)
    run(engine, *(request(prompt(81, seed), 6) for seed in range(6)))
    for seed in range(6):
        assert cached(engine, prompt(81, seed)) >= 72
    assert engine.stats.kv_dir_loaded_tokens and not engine.stats.kv_dir_errors


@every_cache
@pytest.mark.parametrize(("ahead", "drafts"), [(False, 0), (True, 0), (False, 4)])
def test_crowds_with_hang_ups_on_two_workers_and_a_small_disk(tmp_path, kind, ahead, drafts):
    draw = random.Random(1)
    engines = [start(tmp_path, kind, 12_000, ahead, drafts) for _ in range(2)]
    sequences, ended = [], []
    for _ in range(300):
        engine = draw.choice(engines)
        if draw.random() < 0.2:
            tokens = prompt(90, draw.randrange(5))[: draw.randrange(1, 90)] + prompt(draw.randrange(6), draw.random())
            fields = {"cache_salt": draw.choice("ab"), "tenant": draw.choice("xy"), "alone": draw.random() < 0.05}
            sequences.append((engine, Sequence(request(tokens, draw.randrange(1, 25), **fields))))
            engine.submit(sequences[-1][1])
        if sequences and draw.random() < 0.02:
            owner, sequence = draw.choice(sequences[-4:])
            owner.cancel(sequence)
            ended.append(sequence)
        engine.step()
    for engine in engines:
        while engine.step():
            pass
        assert engine.stats.kv_dir_loaded_tokens and not engine.stats.kv_dir_errors
        assert all(pool.free == pool.size for pool in engine.scheduler.cache.pools.values())
    for _, each in sequences:
        assert each in ended or each.tokens[each.prompt_length :] == answer(each.request)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.kv")) <= 12_000


def test_sequences_that_arrive_together_read_a_prefix_once(tmp_path):
    cached(start(tmp_path), prompt(81))
    events = run(engine := start(tmp_path), *(request([*prompt(80), own], 1) for own in range(3)))
    assert [event["cached_tokens"] for event in events] == [80] * 3 and engine.stats.kv_dir_loaded_tokens == 80


def test_a_long_prompt_that_is_cut_off_leaves_a_hybrids_states(tmp_path):
    first = start(tmp_path, "hybrid")
    first.scheduler.cache.spacing = 24
    first.submit(Sequence(request(prompt(100), 6)))
    for _ in range(4):
        first.step()
    first.scheduler.schedule = list  # it computes no more, and never ends the sequence
    run(first)
    assert cached(start(tmp_path, "hybrid"), prompt(100)) == 48


def test_the_end_of_a_prefix_is_evicted_first_and_use_keeps_the_rest(tmp_path):
    engine = start(tmp_path, limit=30 * 64)  # files
    cached(engine, prompt(41, 1))
    cached(engine, prompt(41, 2))
    assert cached(engine, prompt(41, 1)) == 40  # from memory
    cached(engine, prompt(41, 3))
    assert cached(start(tmp_path), prompt(41, 1)) == 40
    assert 16 <= cached(start(tmp_path), prompt(41, 2)) < 40


@pytest.mark.parametrize("method", ["has", "read"])
def test_a_disk_that_hangs_holds_up_no_other_sequence_and_then_nobody(tmp_path, monkeypatch, caplog, method):
    cached(start(tmp_path), prompt(81))
    engine, answers = start(tmp_path), threading.Event()
    usual = getattr(engine.disk.folder, method)
    monkeypatch.setattr(engine.disk.folder, method, lambda *given: answers.wait(60) and usual(*given))
    monkeypatch.setattr(loading, "STALLED_SECONDS", 1e9)
    try:
        for sequence in (waits := Sequence(request(prompt(81), 6)), other := Sequence(request([5], 20))):
            engine.submit(sequence)
        while not other.finished:
            engine.step()
        assert waits.computed == 0
        monkeypatch.setattr(loading, "STALLED_SECONDS", 0)
        while not waits.finished:
            engine.step()
    finally:
        answers.set()
    assert waits.tokens[81:] == answer(waits.request) and "doesn't answer" in caplog.text
    monkeypatch.setattr(loading, "STALLED_SECONDS", 1e9)
    cached(start(tmp_path), prompt(81, 1))
    run(engine)
    assert cached(engine, prompt(81, 1)) == 80


def test_a_flush_writes_what_running_sequences_have_computed(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SHARE", 0)
    engine = start(tmp_path)
    engine.submit(sequence := Sequence(request(prompt(81), 6)))
    for _ in range(3):
        engine.step()
    assert not list(tmp_path.rglob("*.kv"))
    flushed = engine.flush()
    while not flushed.is_set():
        engine.step()
    assert len(list(tmp_path.rglob("*.kv"))) == (len(sequence.tokens) - 1) // PAGE >= 20
