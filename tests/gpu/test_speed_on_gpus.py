"""Triton attention, CUDA graphs and the measured cache, together. Run with `pytest -m gpu`."""

import pytest
import torch

from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny

pytestmark = pytest.mark.gpu

PROMPTS = [random_prompt(length, seed=length) for length in (1, 17, 100, 300, 5)]


@pytest.fixture(autouse=True)
def recent_cuda():
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a CUDA device from sm_80 on")


@pytest.mark.parametrize("config", [{}, {"model_type": "mistral", "sliding_window": 24}])
def test_captured_steps_give_the_tokens_of_transformers(tmp_path, config):
    model = save_tiny(tmp_path, **config)
    service = start_service(tmp_path, devices="cuda:0", kv_memory="16MiB")
    assert (service.handshake.deployment.execution, service.handshake.deployment.warnings) == ("captured", [])
    events = run(service.engine, *(request(prompt, 60) for prompt in PROMPTS))
    assert [event["ids"] for event in events] == [greedy(model, prompt, 60) for prompt in PROMPTS]


def test_a_sampled_answer_is_the_cpus_and_no_step_waits_for_the_device(tmp_path):
    save_tiny(tmp_path)
    options = {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "logprobs": 2, "logit_bias": {5: 1}, "min_tokens": 3}
    requests = [request(prompt, 40, presence_penalty=index % 2, **options) for index, prompt in enumerate(PROMPTS)]
    expected = run(start_service(tmp_path).engine, *requests)
    engine = start_service(tmp_path, devices="cuda:0", kv_memory="16MiB").engine
    launch = engine.launch

    def strict(batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    engine.launch = strict
    assert [event["ids"] for event in run(engine, *requests)] == [event["ids"] for event in expected]


def test_a_full_batch_stays_within_max_memory(tmp_path):
    save_tiny(tmp_path, vocab_size=32000)
    engine = start_service(tmp_path, devices="cuda:0", max_memory="4GiB").engine
    torch.cuda.reset_peak_memory_stats()
    run(engine, *(request(random_prompt(200, seed), 20, 1, top_p=0.9, logprobs=20) for seed in range(256)))
    assert 2 * 2**30 < torch.cuda.max_memory_reserved() <= 4 * 2**30
