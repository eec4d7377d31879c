"""Hybrid models on the paged runner, against `generate()`: the prefix cache, preemption, drafts and failover."""

import re

import pytest
import torch

from tests.support.architectures import HYBRID, save
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.engine import scheduler
from workers.engine.kv_cache import PAGE_SIZE
from workers.model.capacity import size_hybrid
from workers.model.runners.survey import NotPageable, survey

GPU, GIB = torch.device("cuda:0"), 2**30
KIMI = {"layer_types": HYBRID, "mlp_layer_types": ["dense"] * 2, "num_key_value_heads": 4, "linear_num_heads": 2}


@pytest.fixture(scope="module", params=["Qwen3.5", "Nemotron-H", "LFM2"])
def hybrid(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model = save(folder, request.param)
    service = start_service(folder, step_tokens=40, max_batch=4)
    deployment = service.handshake.deployment
    words = "one native call" if request.param == "Qwen3.5" else "native attention and recurrence"
    assert words in deployment.execution_reason and not deployment.warnings
    return model, service.engine


def test_later_turns_and_branches_go_on_from_snapshots(hybrid):
    model, engine = hybrid
    system = random_prompt(70)
    prompts = [system + random_prompt(30, seed) for seed in (1, 2, 3)]
    events = run(engine, *(request(each, 20) for each in prompts))
    assert [event["ids"] for event in events] == [greedy(model, each, 20) for each in prompts]
    assert [event["cached_tokens"] for event in events] == [0, 64, 64]

    turns = [prompts[0] + events[0]["ids"] + [5, 6, 7], prompts[1][:-3] + random_prompt(9)]
    events = run(engine, *(request(each, 6) for each in turns))
    assert [event["ids"] for event in events] == [greedy(model, each, 6) for each in turns]
    assert [event["cached_tokens"] for event in events] == [112, 80]


def test_an_answer_that_another_worker_began_goes_on(hybrid):
    model, engine = hybrid
    expected = greedy(model, prompt := random_prompt(20, 4), 30)
    assert run(engine, request(prompt, 30, generated=expected[:17]))[0]["ids"] == expected[17:]


def test_refused_drafts_leave_no_trace_in_the_state(hybrid, monkeypatch):
    model, engine = hybrid
    expected = greedy(model, prompt := random_prompt(9, 5), 40)

    def partly_right(sequence, most, reach):
        drafts = expected[sequence.generated :][: min(most, 39 - sequence.generated, 5)]
        return [token + (index == sequence.generated % 6) for index, token in enumerate(drafts)]

    monkeypatch.setattr(scheduler, "draft", partly_right)
    before = engine.stats
    assert run(engine, request(prompt, 40))[0]["ids"] == expected
    accepted = engine.stats.accepted_tokens - before.accepted_tokens
    assert 0 < accepted < engine.stats.guessed_tokens - before.guessed_tokens


def test_preempted_sequences_go_on(hybrid):
    model, engine = hybrid
    pool, prompts = engine.scheduler.cache.pool, [random_prompt(14, seed) for seed in (6, 7, 8)]
    taken = [pool.allocate() for _ in range(pool.free - 5)]
    events = run(engine, *(request(each, 40) for each in prompts))
    pool.release(taken)
    assert engine.stats.preemptions and [event["ids"] for event in events] == [
        greedy(model, each, 40) for each in prompts
    ]


@pytest.mark.parametrize(
    ("model_type", "config", "words"),
    [
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, "functions that"),
        ("kimi_linear", KIMI, "neither a gated delta rule nor Mamba-2"),
    ],
)
def test_another_recurrence_is_found_however_faint_it_is(tmp_path, model_type, config, words):
    model = save_tiny(tmp_path, model_type, **config)
    for name, weight in model.named_parameters():
        if re.search(r"layers\.0\..*(out|o)_proj", name):
            weight.data *= 1e-6
    with pytest.raises(NotPageable, match=words):
        survey(model, torch.device("cpu"))


def sized(context, room, **settings):
    """Qwen3.5-9B's sizes."""
    return size_hybrid(ModelSettings(model="m", **settings), context, {GPU: room}, {GPU: 32768}, {GPU: 50 * 2**20})


@pytest.mark.parametrize(("context", "room"), [(32768, 55 * GIB), (32768, 4 * GIB), (110_000, 4 * GIB)])
def test_states_leave_room_for_a_full_context(context, room):
    capacity = sized(context, room, max_context=context)
    states = capacity.max_batch + capacity.snapshots + 1
    assert capacity.kv_bytes == capacity.pages * PAGE_SIZE * 32768 + states * 50 * 2**20 <= room
    assert (capacity.max_context, capacity.warnings) == (context, ())
    assert capacity.snapshots >= 2 * capacity.max_batch >= 2


def test_a_context_that_nobody_asked_for_leaves_room_for_a_batch():
    capacity = sized(262_144, 8 * GIB)
    assert capacity.max_batch == 13 and "The context is limited to 19" in capacity.warnings[0]


def test_a_batch_that_the_states_dont_allow_is_named():
    assert sized(4096, 4 * GIB, max_batch=30).max_batch == 30
    assert "--max-batch is limited to 37: each sequence keeps 50" in sized(4096, 4 * GIB, max_batch=99).warnings[0]
    assert "batch is limited to 1," in sized(120_000, 4 * GIB, max_context=120_000).warnings[0]
    with pytest.raises(StartupError, match="Not enough memory"):
        sized(4096, GIB // 10)
