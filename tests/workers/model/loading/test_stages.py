"""A sharded worker, on two CPU stages."""

import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.devices import load_model
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model import loading
from workers.model.loading.stages import Pipeline
from workers.model.runners.build import build_engine

PROMPTS = [random_prompt(length, seed=length) for length in (1, 16, 17, 40, 90)]
NEVER = 60  # seconds; this only stops a hang


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, num_hidden_layers=4, tie_word_embeddings=True)


@pytest.mark.parametrize("devices", ["cpu+cpu", "cpu+cpu+cpu"])
def test_tokens_equal_generate(tiny, devices):
    service = start_service(tiny[0], devices=devices, step_tokens=32)
    events = run(service.engine, *(request(prompt, 20) for prompt in PROMPTS))
    assert [event["ids"] for event in events] == [greedy(tiny[1], prompt, 20) for prompt in PROMPTS]
    assert service.handshake.deployment.stages == service.engine.scheduler.stages == devices.count("cpu")


def test_one_batch_is_in_the_second_stage_while_another_is_in_the_first(tiny):
    loaded = load_model(tiny[0], devices="cpu+cpu")
    engine = build_engine(loaded, ModelSettings()).engine
    layers = loaded.model.model.layers
    meeting, entries = threading.Barrier(2, timeout=NEVER), {"first": 0, "second": 0}

    def meet(stage, skipped):
        def hook(module, args):
            entries[stage] += 1
            if entries[stage] != skipped:
                meeting.wait()

        return hook

    # The first two passes start together, and the engine waits for the older, which so must not be overtaken.
    begun, launch = threading.Event(), engine.runner.launch
    layers[0].register_forward_pre_hook(lambda *_: begun.set())

    def in_order(step, work):
        assert work[0][0].request.prompt == PROMPTS[1] or begun.wait(NEVER)
        return launch(step, work)

    engine.runner.launch = in_order

    # Two requests of five steps make ten passes. Each but the last stays in stage two until the next is in stage one.
    layers[0].mlp.register_forward_pre_hook(meet("first", skipped=1))
    layers[-1].mlp.register_forward_pre_hook(meet("second", skipped=10))
    events = run(engine, *(request(prompt, 5) for prompt in PROMPTS[1:3]))
    assert entries == {"first": 10, "second": 10}
    assert [event["ids"] for event in events] == [greedy(tiny[1], prompt, 5) for prompt in PROMPTS[1:3]]


def test_a_pass_holds_only_the_stage_that_it_is_in_and_frees_it_on_failure(tiny):
    model = load_model(tiny[0]).model
    stages = {f"model.layers.{index}": index // 2 for index in range(4)}
    pipeline = Pipeline(model, dict.fromkeys(stages, torch.device("cpu")), stages)
    seen = []

    def note(*_):
        seen.append([stage for stage, turn in pipeline._turns.items() if turn.locked()])

    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(note)
    model.model.norm.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(torch.tensor([PROMPTS[1]]))
    note()
    assert seen == [[0], [0], [1], [1], []]


def test_tensors_cross_to_another_device_once_and_the_tied_head_is_copied_there(tiny):
    """The meta device stands in for a second GPU: like one, it refuses tensors from elsewhere."""
    model = load_model(tiny[0]).model
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
    second = ["model.layers.1", "model.layers.2", "model.layers.3", "model.norm", "lm_head"]
    devices = dict.fromkeys(first, torch.device("cpu")) | dict.fromkeys(second, torch.device("meta"))
    loading._settle(model, devices)
    Pipeline(model, devices, {name: int(name in second) for name in devices if "layers" in name})
    crossings = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.ops.aten._to_copy.default and result.device != args[0].device:
                crossings.append(result.shape)
            return result

    with Watch():
        logits = model(torch.tensor([PROMPTS[1]]), use_cache=False).logits
    assert logits.is_meta and model.lm_head.weight.is_meta and model.model.embed_tokens.weight.is_cpu
    assert len(crossings) == 4  # hidden states, cosines, sines and positions, for three layers


def test_more_devices_than_layers(tiny):
    with pytest.raises(StartupError, match="too few layers"):
        load_model(tiny[0], devices="+".join(["cpu"] * 5))
