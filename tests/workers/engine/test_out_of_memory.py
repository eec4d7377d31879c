"""A real model whose allocator really fails, on steps of more than a few tokens."""

import gc
import weakref

import pytest
import torch

from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny


@pytest.mark.parametrize("devices", ["cpu", "cpu+cpu"])
def test_answers_are_whole_and_right_though_steps_run_out_of_memory(tmp_path, devices):
    model = save_tiny(tmp_path)
    engine = start_service(tmp_path, devices=devices, eager=True).engine

    def allocate(module, inputs):
        if inputs[0].shape[1] > 5:
            torch.empty(2**60, dtype=torch.uint8)

    engine.runner.paged.model.model.layers[1].mlp.register_forward_pre_hook(allocate)  # after some KV has been written
    prompts = [random_prompt(20 + 3 * seed, seed) for seed in range(12)]
    events = run(engine, *(request(prompt, 12) for prompt in prompts))
    assert [event["ids"] for event in events] == [greedy(model, prompt, 12) for prompt in prompts]
    assert engine.stats.out_of_memory and engine.stats.kv_usage == 0


def test_a_stage_that_ran_out_of_memory_lets_go_of_its_tensors_at_once(tmp_path):
    save_tiny(tmp_path)
    engine = start_service(tmp_path, devices="cpu+cpu", eager=True).engine
    activations = []

    def allocate(module, inputs):
        if inputs[0].shape[1] > 5:
            activations.append(weakref.ref(inputs[0]))
            torch.empty(2**60, dtype=torch.uint8)

    engine.runner.paged.model.model.layers[1].mlp.register_forward_pre_hook(allocate)
    gc.disable()
    try:
        run(engine, *(request(random_prompt(20, seed), 2) for seed in range(2)))
        assert activations and all(each() is None for each in activations)
    finally:
        gc.enable()


def test_any_other_error_in_a_step_ends_the_worker(tmp_path):
    save_tiny(tmp_path)
    engine = start_service(tmp_path, eager=True).engine
    engine.runner.paged.model.model.norm.register_forward_pre_hook(lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        run(engine, request([5], 1))
