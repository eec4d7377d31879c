"""Some seeded answers in every circumstance that must not change a bit of them."""

import torch

from tests.support.architectures import ARCHITECTURES
from tests.support.engines import request, run
from tests.support.models import random_prompt, save_tiny
from workers.engine.kv_cache import KVCache
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler

WIDE = ("Llama", "Gemma 3", "Qwen3-MoE")
ANSWER = 12  # tokens


def save_wide(folder, name):
    """A tiny model that is wide enough for torch to share its steps among threads, in parts that fit no vector."""
    kind = ARCHITECTURES[name]
    wider = {"hidden_size": 128, "intermediate_size": 1032, "initializer_range": 0.1}
    wider |= {"moe_intermediate_size": 272, "num_experts": 8, "num_experts_per_tok": 3} if "MoE" in name else {}
    save_tiny(folder, kind.model_type, **kind.config | wider)
    return folder


def subjects():
    """One crosses attention's chunks and has its prompt scored. One is made to repeat itself, as drafts do."""
    return [
        request(random_prompt(62), ANSWER, temperature=0.9, top_p=0.9, seed=1, logprobs=5, score_prompt=True),
        request([7, 7, 7, 7, 7, 7, 9] * 4, ANSWER, logit_bias={7: 100}, logprobs=2),
        request([11, 12, 13] * 7, ANSWER, temperature=1, seed=2, frequency_penalty=0.5, logprobs=0),
    ]


def bits(event):
    assert "error" not in event, event
    return event["ids"], event["logprobs"], event.get("prompt_logprobs")


def differences(service):
    """The circumstances in which an answer is not the one given alone, with one thread and no drafts."""
    real, asked, usual = service.engine.scheduler, subjects(), torch.get_num_threads()
    paged = service.handshake.deployment.runner == "paged"

    def engine(pages=real.cache.pool.size, step_tokens=real.step_tokens, drafts=0):
        cache = KVCache(pages, real.cache.page_size, real.cache.window, real.cache.share_prefixes)
        return Engine(Scheduler(cache, real.max_batch, step_tokens, real.stages, drafts), service.engine.runner)

    def alone(engine):
        return [bits(run(engine, each)[0]) for each in asked]

    def cached():
        answers = alone(first)
        assert first.stats.prefix_hits or not paged
        return answers

    def crowded():
        crowd = [request(random_prompt(3 + 5 * seed, seed), 4 + seed, logprobs=20) for seed in range(5)]
        return [bits(each) for each in run(engine(), *crowd[:2], *asked, *crowd[2:])[2:5]]

    def threaded():
        torch.set_num_threads(3)
        try:
            return [bits(each) for each in run(engine(), *asked)]
        finally:
            torch.set_num_threads(1)

    def speculating():
        answers = alone(own := engine(drafts=real.draft_budget))
        assert 0 < own.stats.accepted_tokens < own.stats.guessed_tokens or not real.draft_budget
        return answers

    def preempted():
        own = engine(pages=6 if real.cache.window else 8)
        answers = [bits(each) for each in run(own, *asked)]
        assert own.stats.preemptions
        return answers

    def moved():
        """What a gateway asks of the next worker."""
        cut = 5
        rests = [
            each.model_copy(update={"generated": ids[:cut]}) for each, (ids, *_) in zip(asked, expected, strict=True)
        ]
        pairs = zip(expected, map(bits, run(engine(), *rests)), strict=True)
        return [(old[0][:cut] + new[0], old[1][:cut] + new[1], new[2]) for old, new in pairs]

    circumstances = {
        "from the cache": cached,
        "in a crowd": crowded,
        "in small chunks": lambda: [bits(each) for each in run(engine(step_tokens=13), *asked)],
        "with three threads": threaded,
        "with speculation": speculating,
        "after preemption": preempted,
        "after failover": moved,
    }
    torch.set_num_threads(1)
    try:
        expected = alone(first := engine())
        return [name for name, answers in circumstances.items() if answers() != expected]
    finally:
        torch.set_num_threads(usual)
