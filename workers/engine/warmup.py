"""Runs a made-up request before the worker says it is ready, so that no real one pays for first-time costs."""

import time

from workers.engine.cache import KVCache
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence
from workers.protocol.errors import StartupError
from workers.protocol.messages import Event, GenerateRequest, Sampling

PROMPT_TOKENS = 24
ANSWER_TOKENS = 6


def warm_up(engine: Engine, vocab_size: int, max_context: int) -> float | None:
    """Returns one stream's tokens a second. It has its own scheduler, so no counter or cached page shows it."""
    real = engine.scheduler
    cache = KVCache(real.cache.pool.size, real.cache.page_size, real.cache.window, real.cache.share_prefixes)
    trial = Engine(Scheduler(cache, real.max_batch, real.step_tokens), engine.runner, engine.launch)
    answer = min(ANSWER_TOKENS, max_context // 2)
    prompt = [(100 + 7 * index) % vocab_size for index in range(min(PROMPT_TOKENS, max_context - answer))]
    times: list[float] = []

    def note(events: list[tuple[Sequence, Event]]) -> None:
        if error := events[0][1].get("error"):
            raise StartupError(f"The warm-up, a request of {len(prompt)} tokens, failed. {error}")
        times.append(time.perf_counter())

    trial.publish = note
    trial.submit(Sequence(GenerateRequest(prompt=prompt, max_tokens=answer, sampling=Sampling(top_p=0.9))))
    while trial.step():
        pass
    return (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else None  # the first decode step is cold
