"""Chooses how a generative model is run, and builds its engine."""

from dataclasses import dataclass

from workers.engine.cache import KVCache
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.model import packing
from workers.model.capacity import Capacity, context_limit, size_cache
from workers.model.loading import Loaded
from workers.model.paged import PagedRunner
from workers.protocol.settings import ModelSettings


@dataclass(frozen=True)
class Built:
    engine: Engine
    capacity: Capacity
    runner: str
    reason: str


def build_engine(loaded: Loaded, settings: ModelSettings) -> Built:
    packing.pack(loaded.model)
    runner = PagedRunner(loaded.model, loaded.input_device)
    context = context_limit(loaded.model.config, settings)
    capacity = size_cache(settings, context, loaded.kv_room, runner.token_bytes(), runner.window)
    runner.allocate(capacity.pages)
    cache = KVCache(capacity.pages, window=runner.window)
    engine = Engine(Scheduler(cache, capacity.max_batch, capacity.step_tokens, loaded.stages), runner)
    return Built(engine, capacity, "paged", "the only runner")
