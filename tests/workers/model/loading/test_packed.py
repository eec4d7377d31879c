"""Quantised and GGUF checkpoints, loaded as a worker does it, against what the tools that wrote them compute."""

import json
from operator import attrgetter

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.devices import load_model
from tests.support.engines import request, run, start_service
from tests.support.ranks import on_ranks
from tests.support.samples import LOGITS, PROMPT, assert_writers_logprobs, last_step, sample
from tests.support.simulated_gpu import machine
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.devices.placement import weight_bytes
from workers.model import experts
from workers.model.loading.skeleton import Skeleton

MIXTURES = ["gptq-moe", "gpt-oss", "qwen3.5-moe"]


def assert_writers_logits(model, name):
    with torch.inference_mode():
        logits = model(torch.tensor([PROMPT]), use_cache=False).logits[0, -1]
    # The files' offsets are rounded to 16 bits.
    assert_close(logits, LOGITS[name], atol=0.005 * LOGITS[name].std(), rtol=0)


@pytest.mark.parametrize("name", LOGITS)
def test_each_sample_stays_packed_and_gives_its_writers_logits(name, tmp_path):
    result = load_model(sample(name, tmp_path))
    assert_writers_logits(result.model, name)
    assert result.deployment.warnings == []
    stacks = [each for each in experts.find(result.model).values() if experts.is_plain(each)]
    layers = [key for key, each in result.model.named_modules() if type(each) is nn.Linear and key.endswith("q_proj")]
    assert bool(stacks or layers) == name.endswith("f16")


@pytest.mark.parametrize("name", ["act-order-3", "fp8", "gemma4", *MIXTURES])
def test_plain_torch_runs_them_too(name, tmp_path):
    assert_writers_logits(load_model(sample(name, tmp_path), eager=True).model, name)


@pytest.mark.parametrize("name", ["awq", "act-order-4", "llama3", "gemma3", "gptq-moe", "qwen3.5-moe"])
def test_they_take_the_fused_step(name, tmp_path):
    service = start_service(sample(name, tmp_path), max_context=64)
    assert_writers_logprobs(last_step(service), name)
    deployment = service.handshake.deployment
    assert "one native call" in deployment.execution_reason and deployment.warnings == []


@pytest.mark.parametrize("name", ["gptq", "llama3"])
def test_in_bfloat16_a_row_has_the_same_bits_in_any_batch(name, tmp_path):
    engine = start_service(sample(name, tmp_path), dtype="auto", max_context=64).engine
    requests = [request(PROMPT[at : at + 9], 6, logprobs=2) for at in range(8)]
    alone = [run(engine, each)[0]["logprobs"] for each in requests]
    assert [event["logprobs"] for event in run(engine, *requests)] == alone


def test_plain_torch_is_never_used_in_silence(tmp_path):
    (warning,) = start_service(sample("awq", tmp_path), eager=True).handshake.deployment.warnings
    assert "widened for each product" in warning


@pytest.mark.parametrize("name", ["llama3", "qwen3-moe"])
def test_stages(name, tmp_path):
    assert_writers_logprobs(last_step(start_service(sample(name, tmp_path), devices="cpu+cpu", max_context=64)), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq", "llama-split", "gptq-moe", "llama-f16"])
def test_each_rank_takes_its_share_of_the_packed_weights(name, tmp_path):
    assert_writers_logprobs(on_ranks(last_step, sample(name, tmp_path), max_context=64), name)


def step_on_gpus(model, devices):
    machine.reset(gpus=devices.count("cuda"))
    small = {"max_batch": 2, "step_tokens": 8, "kv_memory": 2**20, "max_context": 48, "speculate": False}
    service = start_service(model, devices=devices, **small)
    machine.clear_counts()
    return last_step(service), service.handshake.deployment, [*machine.faults, *machine.syncs], machine.replayed


@pytest.mark.parametrize(("name", "devices"), [("act-order-4", "cuda:0"), ("qwen3-moe", "cuda:0+cuda:1")])
def test_on_gpus_they_are_unpacked_inside_captured_products(simulate, tmp_path, name, devices):
    event, deployment, faults, replayed = simulate(step_on_gpus, sample(name, tmp_path), devices)
    assert (deployment.execution, deployment.warnings, faults) == ("captured", [], [])
    assert replayed["triton quantized_product"]
    assert_writers_logprobs(event, name)


def test_act_order_cannot_be_split_by_tensor(tmp_path):
    skeleton = Skeleton(ModelSettings(model="tiny"), sample("act-order-4", tmp_path))
    with pytest.raises(StartupError, match=r"its checkpoint has act-order, .* Use --split layers"):
        skeleton.split(2)


@pytest.mark.parametrize("name", ["fp8", "gpt-oss"])
def test_modules_on_disk_are_widened_with_a_warning(name, tmp_path):
    result = load_model(sample(name, tmp_path), device_map={"model.layers.0": "disk"})
    assert_writers_logits(result.model, name)
    assert any("widened as they load, since some modules are on disk" in each for each in result.deployment.warnings)


@pytest.mark.slow
def test_an_adapter_is_merged_into_widened_weights(tmp_path):
    from peft import LoraConfig, get_peft_model

    folder = sample("awq", tmp_path)
    packed = load_model(folder).model
    del packed.config.quantization_config
    base = type(packed)(packed.config)
    base.load_state_dict({key: attrgetter(key)(packed).clone() for key in base.state_dict()})
    assert_writers_logits(base.eval(), "awq")
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    service = start_service(folder, adapter=str(tmp_path / "adapter"))
    with torch.inference_mode():
        expected = adapted(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)
    step = last_step(service)
    assert step["logprobs"][0][0] == pytest.approx(expected.max().item(), abs=1e-3)
    assert any("--lora keeps them packed" in each for each in service.handshake.deployment.warnings)


def test_a_16_bit_gguf_file_can_be_quantised_and_others_cannot(tmp_path):
    assert load_model(sample("llama-f16", tmp_path), quantize="int8").deployment.quantization == "int8"
    with pytest.raises(StartupError, match="quantised already"):
        load_model(sample("llama3", tmp_path), quantize="int8")


@pytest.mark.parametrize("name", ["gptq", "awq", "w4a16", "w8a8", "fp8", "mxfp4", "gptq-moe"])
def test_the_plan_is_within_a_tenth_with_the_weights_and_without(name, tmp_path):
    folder = sample(name, tmp_path)
    measured = load_model(folder, dtype="bfloat16", eager=True).deployment.weight_bytes
    for _ in ("with", "without"):
        planned = weight_bytes(Skeleton(ModelSettings(model=name), folder).shape("bfloat16", "cpu").parts)
        assert planned == pytest.approx(measured, rel=0.1)
        (folder / "model.safetensors").unlink(missing_ok=True)


def test_a_checkpoint_that_is_cut_short_or_lacks_a_layer_is_refused(tmp_path):
    folder = sample("gptq", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(StartupError, match=r"no weights of the right shape .* model.layers.1"):
        load_model(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(StartupError, match=r"model.safetensors is cut short. Copy or download"):
        load_model(folder)


def test_a_config_that_transformers_would_take_for_an_unquantised_one(tmp_path):
    folder = sample("w8a8", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    early = {"compression_config": config.pop("quantization_config")}
    (folder / "config.json").write_text(json.dumps(config | early))
    assert_writers_logits(load_model(folder).model, "w8a8")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W8A8_SQ_PER_CHANNEL"}}))
    with pytest.raises(StartupError, match="can't read ModelOpt's W8A8_SQ_PER_CHANNEL"):
        load_model(folder)
