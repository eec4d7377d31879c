"""The paged engine against transformers, on a tiny model whose every token depends on its whole context."""

import pytest
import torch

from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from workers.engine.kv_cache import PAGE_SIZE
from workers.engine.sequence import Sequence

PROMPTS = [random_prompt(length, seed=length) for length in (1, 15, 16, 17, 33, 100, 190)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder)


@pytest.fixture(scope="module")
def expected(tiny):
    return [greedy(tiny[1], prompt, 40) for prompt in PROMPTS]


@pytest.mark.parametrize("step_tokens", [7, 16, 256])
def test_a_mixed_batch_in_chunks_of_any_size(tiny, expected, step_tokens):
    engine = start_service(tiny[0], step_tokens=step_tokens).engine
    assert [event["ids"] for event in run(engine, *(request(prompt, 40) for prompt in PROMPTS))] == expected


def test_preemption_changes_nothing(tiny, expected):
    engine = start_service(tiny[0], kv_memory="128KiB").engine
    assert [event["ids"] for event in run(engine, *(request(prompt, 40) for prompt in PROMPTS))] == expected
    assert engine.stats.preemptions > 0
    assert engine.stats.kv_usage == 0


def test_requests_that_arrive_together_share_their_prefix(tiny):
    prompts = [random_prompt(10 * PAGE_SIZE) + random_prompt(5, seed) for seed in range(1, 5)]
    events = run(start_service(tiny[0], step_tokens=100).engine, *(request(prompt, 10) for prompt in prompts))
    assert [event["cached_tokens"] for event in events] == [0, 160, 160, 160]
    assert [event["ids"] for event in events] == [greedy(tiny[1], prompt, 10) for prompt in prompts]


def test_repetition_penalty_is_that_of_transformers(tiny):
    (event,) = run(start_service(tiny[0]).engine, request(PROMPTS[5], 40, repetition_penalty=1.5))
    assert event["ids"] == greedy(tiny[1], PROMPTS[5], 40, repetition_penalty=1.5) != greedy(tiny[1], PROMPTS[5], 40)


def test_a_sampled_answer_is_the_same_alone_batched_and_resumed(tiny):
    engine = start_service(tiny[0]).engine
    options = {"temperature": 1, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
    (alone,) = run(engine, request(PROMPTS[4], 60, **options))
    batched, resumed, other_choice = run(
        engine,
        request(PROMPTS[4], 60, **options),
        request(PROMPTS[4], 60, generated=alone["ids"][:23], **options),
        request(PROMPTS[4], 60, choice=1, **options),
    )
    assert batched["ids"] == alone["ids"] != other_choice["ids"]
    assert resumed["ids"] == alone["ids"][23:]


def test_prompt_logprobs_across_chunks_and_despite_a_cached_prefix(tiny):
    engine = start_service(tiny[0], step_tokens=32).engine
    prompt = PROMPTS[5]
    run(engine, request(prompt, 1))
    (event,) = run(engine, request(prompt, 0, score_prompt=True, logprobs=2))
    with torch.no_grad():
        truth = tiny[1](torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    own = truth.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]
    assert [logprob for logprob, _ in event["prompt_logprobs"]] == pytest.approx(own.tolist(), abs=1e-3)
    assert [[index for index, _ in top] for _, top in event["prompt_logprobs"]] == truth.topk(2).indices.tolist()
    assert (event["ids"], event["finish"]) == ([], "length")


def test_nan_fails_one_request_and_its_pages_harm_no_other(tmp_path):
    model = save_tiny(tmp_path)
    poison = 350
    with torch.no_grad():
        model.get_input_embeddings().weight[poison] = torch.nan
    model.save_pretrained(tmp_path)
    engine = start_service(tmp_path, kv_memory="64KiB").engine
    sampled = {"temperature": 1, "top_p": 0.5, "top_k": 5, "logprobs": 1}
    broken, beside = run(engine, request([poison] * 90, 5, **sampled), request(PROMPTS[1], 10))
    (after,) = run(engine, request(PROMPTS[5], 20))
    assert "not finite" in broken["error"]
    assert beside["ids"] == greedy(model, PROMPTS[1], 10)
    assert after["ids"] == greedy(model, PROMPTS[5], 20)


def test_a_cancelled_sequence_is_gone_at_the_next_step(tiny):
    engine = start_service(tiny[0]).engine
    engine.submit(sequence := Sequence(request(PROMPTS[5], 100)))
    for _ in range(3):
        engine.step()
    engine.cancel(sequence)
    assert not engine.step()
    assert (engine.stats.steps, engine.stats.running, engine.stats.kv_usage) == (3, 0, 0)
