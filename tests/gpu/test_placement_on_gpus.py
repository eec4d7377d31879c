"""Run with scripts/gpu-check. The weights are random, and nothing is downloaded."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.gpu.machine import REHEARSAL, sized
from tests.gpu.wide_models import release
from tests.support.devices import load_model
from tests.support.encoders import TEXTS, post, save_encoder
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.servers import Server
from workers.devices import inventory

pytestmark = pytest.mark.gpu

PROMPTS = [random_prompt(length, seed=length) for length in (1, 17, 100)]
RUNNERS = ["paged", "per-sequence"]
SIZES = {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 256, "tie_word_embeddings": True}


@pytest.fixture
def gpus():
    yield ["cpu", "cpu"] if REHEARSAL else inventory.gpu_names()
    release()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, **SIZES)


def check_tokens(folder, reference, **settings):
    """In float32 the tokens are those that transformers gives on the CPU."""
    service = start_service(folder, kv_memory="16MiB", **settings)
    events = run(service.engine, *(request(prompt, 20) for prompt in PROMPTS))
    assert [event["ids"] for event in events] == [greedy(reference, prompt, 20) for prompt in PROMPTS]
    return service.handshake.deployment


def ends(deployment):
    """The devices of the first module and the last."""
    return [deployment.device_map.get(name) or deployment.device_map[""] for name in ("model.embed_tokens", "lm_head")]


@pytest.mark.parametrize("runner", RUNNERS)
def test_one_gpu(tiny, gpus, runner):
    assert check_tokens(*tiny, devices=gpus[-1], runner=runner).device_map == {"": gpus[-1]}


@pytest.mark.two_gpus
@pytest.mark.parametrize("runner", RUNNERS)
def test_sharded(tiny, gpus, runner):
    deployment = check_tokens(*tiny, devices="+".join(gpus[:2]), runner=runner)
    assert deployment.stages == 2
    assert ends(deployment) == gpus[:2]


@pytest.mark.parametrize(
    "device_map",
    [
        pytest.param("model.embed_tokens=cpu", marks=pytest.mark.no_rehearsal),
        pytest.param("model.layers.1=cpu", marks=pytest.mark.no_rehearsal),
        "model.layers.1=disk",
    ],
)
def test_offloaded(tiny, gpus, device_map):
    deployment = check_tokens(*tiny, devices=gpus[0], device_map=device_map)
    assert deployment.stages == 1
    assert "OFFLOADED" in deployment.warnings[0]


@pytest.mark.two_gpus
def test_sharded_with_a_layer_on_disk(tiny, gpus):
    deployment = check_tokens(*tiny, devices="+".join(gpus[:2]), device_map="model.layers.1=disk")
    assert ends(deployment) == gpus[:2]


def test_adapter(tmp_path, gpus):
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = get_peft_model(save_tiny(tmp_path / "base"), config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    check_tokens(tmp_path / "base", adapted, devices=gpus[0], adapter=str(tmp_path / "lora"))


@pytest.mark.parametrize("method", ["int8", "int4"])
@pytest.mark.parametrize("device_map", [None, "model.embed_tokens=cpu"])
def test_quantised(tmp_path, gpus, method, device_map):
    if method == "int4" and not REHEARSAL and (gpus == ["mps"] or not inventory.describe(gpus[0]).bfloat16):
        pytest.skip("torchao has no int4 for this GPU")
    model = save_tiny(tmp_path, **SIZES, initializer_range=0.02)
    loaded = load_model(tmp_path, devices=gpus[0], dtype="auto", quantize=method, device_map=device_map)
    ids = torch.tensor(PROMPTS[-1:])
    with torch.inference_mode():
        logits = loaded.model(ids.to(loaded.input_device)).logits.float().cpu()
        assert torch.cosine_similarity(logits, model(ids).logits, dim=-1).mean() > 0.95
    assert type(loaded.model.model.layers[0].mlp.up_proj.weight).__name__.lower().startswith(method)


def test_serve_uses_every_gpu(tiny, gpus):
    with Server("serve", tiny[0], "--max-memory", "3GiB", "--devices", sized("auto", "cpu,cpu")) as server:
        server.wait_for_workers()
        reply = server.post("/v1/completions", prompt=PROMPTS[1], max_tokens=8, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 8
        assert sorted(worker["device_map"][""] for worker in server.workers) == sorted(gpus)
        assert all(worker["kv_bytes"] < 3 * 2**30 for worker in server.workers)


def test_a_tagger_reads_a_long_text_on_the_last_gpu_as_on_the_cpu(tmp_path, gpus):
    save_encoder(tmp_path, "ForTokenClassification", id2label=dict(enumerate(["O", "B-PER", "I-PER"])))
    found = []
    for device in ("cpu", gpus[-1]):
        reply = post(start_service(tmp_path, devices=device), "/classify", input=" ".join(TEXTS * 10)).json()
        found.append([(each["label"], each["start"], each["end"]) for each in reply["data"][0]["entities"]])
    assert found[0] and found[0] == found[1]
