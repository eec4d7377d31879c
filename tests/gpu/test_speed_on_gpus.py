"""Triton attention, CUDA graphs and the measured cache, together. Run with scripts/gpu-check."""

import pytest
import torch

from tests.gpu.machine import DEVICE, REHEARSAL, assert_tuned, require_cuda
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny

pytestmark = pytest.mark.gpu

PROMPTS = [random_prompt(length, seed=length) for length in (1, 17, 100, 300, 5)]


@pytest.fixture(autouse=True)
def recent_cuda():
    require_cuda()


@pytest.mark.parametrize("config", [{}, {"model_type": "mistral", "sliding_window": 24}])
def test_captured_steps_give_the_tokens_of_transformers(tmp_path, config):
    model = save_tiny(tmp_path, **config)
    service = start_service(tmp_path, devices=DEVICE, kv_memory="16MiB")
    assert_tuned(service.handshake.deployment.model_dump())
    events = run(service.engine, *(request(prompt, 60) for prompt in PROMPTS))
    assert [event["ids"] for event in events] == [greedy(model, prompt, 60) for prompt in PROMPTS]


def test_a_sampled_answer_is_the_cpus_and_no_step_waits_for_the_device(tmp_path):
    save_tiny(tmp_path)
    options = {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "logprobs": 2, "logit_bias": {5: 1}, "min_tokens": 3}
    requests = [request(prompt, 40, presence_penalty=index % 2, **options) for index, prompt in enumerate(PROMPTS)]
    expected = run(start_service(tmp_path).engine, *requests)
    engine = start_service(tmp_path, devices=DEVICE, kv_memory="16MiB").engine
    launch = engine.runner.launch

    def strict(step, work):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(step, work)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    if not REHEARSAL:
        engine.runner.launch = strict
    assert [event["ids"] for event in run(engine, *requests)] == [event["ids"] for event in expected]


@pytest.mark.no_rehearsal  # only a GPU's allocator keeps these figures
def test_a_full_batch_stays_within_max_memory(tmp_path):
    save_tiny(tmp_path, vocab_size=32000)
    engine = start_service(tmp_path, devices=DEVICE, max_memory="4GiB").engine
    torch.cuda.reset_peak_memory_stats()
    run(engine, *(request(random_prompt(200, seed), 20, 1, top_p=0.9, logprobs=20) for seed in range(256)))
    assert 2 * 2**30 < torch.cuda.max_memory_reserved() <= 4 * 2**30
