"""Quantised weights against torchao's own, and merged adapters against peft's unmerged ones."""

import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torchao.quantization import Int8Tensor, Int8WeightOnlyConfig, PerRow, quantize_
from transformers import AutoModelForCausalLM, TorchAoConfig

from tests.support import loras
from tests.support.devices import load_model
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.vision import save_seeing
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.devices.placement import weight_bytes
from workers.model.backends.cpu.build import can_build
from workers.model.loading.skeleton import Skeleton

pytestmark = pytest.mark.slow

PROMPT = random_prompt(30)


def answer(folder, **settings):
    (event,) = run(start_service(folder, **settings).engine, request(PROMPT, 15))
    return event["ids"]


def save_lora(model, folder, targets=("q_proj", "down_proj"), seed=0):
    torch.manual_seed(seed)
    adapted = get_peft_model(model, LoraConfig(target_modules=list(targets), init_lora_weights=False)).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@pytest.mark.parametrize("devices", ["cpu", "cpu+cpu"])
def test_int8_gives_the_tokens_of_torchao(tmp_path, devices):
    model = save_tiny(tmp_path)
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    assert answer(tmp_path, quantize="int8", devices=devices) == greedy(model, PROMPT, 15)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize(("method", "most"), [("int8", 0.35), ("int4", 0.25)])
def test_layers_shrink_as_planned_and_logits_stay_close(tmp_path, model_type, method, most):
    model = save_tiny(tmp_path, model_type, tie_word_embeddings=True, initializer_range=0.05)
    loaded = load_model(tmp_path, quantize=method)
    ids = torch.tensor([PROMPT])
    with torch.inference_mode():
        likeness = torch.cosine_similarity(loaded.model(ids).logits, model(ids).logits, dim=-1)
    assert 0.95 < likeness.mean() < 1

    tables = sum(each.weight.nbytes for each in model.modules() if isinstance(each, torch.nn.Embedding))
    matrices = model.get_memory_footprint() - tables + model.lm_head.weight.nbytes
    assert loaded.deployment.weight_bytes - tables < most * matrices
    shape = Skeleton(ModelSettings(quantize=method), tmp_path).shape("float32", "cpu")
    assert weight_bytes(shape.parts) == pytest.approx(loaded.deployment.weight_bytes, rel=0.01)
    assert (loaded.deployment.quantization, loaded.deployment.warnings) == (method, [])


def test_int4_runs_in_the_engine_and_layers_that_it_does_not_suit_get_int8(tmp_path):
    save_tiny(tmp_path, intermediate_size=80)
    model = load_model(tmp_path, quantize="int4").model
    mlp = model.model.layers[0].mlp
    assert [type(layer.weight).__name__[:4] for layer in (mlp.up_proj, mlp.down_proj)] == ["Int4", "Int8"]
    assert answer(tmp_path, quantize="int4") == greedy(model, PROMPT, 15)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's memory map")
def test_the_full_size_weights_are_let_go(tmp_path):
    save_tiny(tmp_path)
    loaded = load_model(tmp_path, quantize="int8")
    assert loaded.model is not None and str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("eager", [False, True])
def test_int8_experts_give_the_logprobs_of_torchao(tmp_path, eager):
    model = save_tiny(tmp_path, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    for stack in (each for each in model.parameters() if each.ndim == 3):
        for matrix in stack.data:
            matrix.copy_(Int8Tensor.from_hp(matrix, PerRow()).dequantize())
    service = start_service(tmp_path, quantize="int8", eager=eager)
    assert service.handshake.deployment.execution == ("compiled" if can_build() and not eager else "eager")
    (event,) = run(service.engine, request(PROMPT, 1, score_prompt=True, logprobs=0))
    with torch.inference_mode():
        expected = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert [logprob for logprob, _ in event["prompt_logprobs"]] == pytest.approx(expected.tolist(), abs=1e-4)


def test_weights_that_were_not_quantised_are_reported(tmp_path):
    save_tiny(tmp_path, "llama4_text", intermediate_size_mlp=96, head_dim=16)  # its experts are of a kind of their own
    (warning,) = load_model(tmp_path, quantize="int8").deployment.warnings
    assert "experts" in warning


def test_a_ready_quantised_checkpoint(tmp_path):
    save_tiny(tmp_path)
    config = TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    model.save_pretrained(tmp_path)
    assert answer(tmp_path) == greedy(model, PROMPT, 15)
    assert load_model(tmp_path).deployment.quantization == "torchao"
    with pytest.raises(StartupError, match="quantised already"):
        load_model(tmp_path, quantize="int4")


@pytest.mark.parametrize("targets", [("q_proj", "down_proj"), ("lm_head",)])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_is_merged(tmp_path, targets):
    base, lora = tmp_path / "base", tmp_path / "lora"
    plain = greedy(save_tiny(base, tie_word_embeddings=True), PROMPT, 15)
    expected = greedy(save_lora(AutoModelForCausalLM.from_pretrained(base), lora, targets), PROMPT, 15)
    assert answer(base, adapter=str(lora)) == answer(lora) == expected != plain
    assert not any("lora" in name for name, _ in load_model(lora).model.named_modules())


def test_an_adapter_is_merged_before_quantising(tmp_path):
    merged = save_lora(save_tiny(tmp_path / "base"), tmp_path / "lora").merge_and_unload()
    quantize_(merged, Int8WeightOnlyConfig(set_inductor_config=False))
    assert answer(tmp_path / "base", adapter=str(tmp_path / "lora"), quantize="int8") == greedy(merged, PROMPT, 15)


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
@pytest.mark.filterwarnings("ignore:.*adapter keys")
def test_an_adapter_for_another_model_is_refused(tmp_path, other):
    save_tiny(tmp_path / "base")
    save_lora(save_tiny(tmp_path / "other", **other), tmp_path / "lora")
    with pytest.raises(StartupError, match="does not fit this model"):
        load_model(tmp_path / "base", adapter=str(tmp_path / "lora"))


@pytest.mark.parametrize("variant", [{"layer_replication": [(0, 2), (1, 2)]}, {"alora_invocation_tokens": [3, 4]}])
def test_an_adapter_that_merging_would_change_is_refused(tmp_path, variant):
    loras.save_lora(save_tiny(tmp_path / "base"), lora := tmp_path / "lora", task_type="CAUSAL_LM", **variant)
    for settings in ({"adapter": str(lora)}, {"lora": {"a": str(lora)}}):
        with pytest.raises(StartupError, match=f"`{next(iter(variant))}`\\), which Baton can't serve"):
            start_service(tmp_path / "base", **settings)


@pytest.mark.parametrize(
    ("whole", "settings", "blind"),
    [(True, {}, None), (True, {"max_images": 0}, "--max-images is 0"), (False, {}, "its text model alone")],
)
def test_a_vision_model_is_loaded_as_its_adapter_was_trained(tmp_path, whole, settings, blind):
    model, _ = save_seeing(base := tmp_path / "base", "qwen3_5")
    model = model if whole else AutoModelForCausalLM.from_pretrained(base)
    adapted = loras.save_lora(model, tmp_path / "lora", target_modules=["q_proj", "o_proj"])
    settings = {"adapter": str(tmp_path / "lora"), "kv_memory": "4MiB", "max_context": 256} | settings
    asked = request(PROMPT, 6, logprobs=0)
    (event,) = run(start_service(base, **settings).engine, asked)
    assert loras.error(adapted, asked, event) < 2e-3 < loras.error(model, asked, event)
    reason = load_model(base, **settings).blind_reason
    assert blind in reason if blind else reason is None


def test_what_cannot_be_combined_is_refused(tmp_path):
    base, prompt = tmp_path / "base", tmp_path / "prompt"
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(save_tiny(base), config).save_pretrained(prompt)
    for settings, complaint in [
        ({"adapter": str(prompt)}, "learnt prompt"),
        ({"adapter": str(base)}, "not a PEFT adapter"),
        ({"adapter": str(prompt), "device_map": "lm_head=disk"}, "on disk"),
        ({"quantize": "int8", "device_map": "lm_head=disk"}, "on disk"),
    ]:
        with pytest.raises(StartupError, match=complaint):
            load_model(base, **settings)


def test_the_fingerprint_covers_what_changes_answers_and_not_the_hardware(tmp_path):
    def fingerprint(**settings):
        return start_service(base, **settings).handshake.fingerprint

    base = tmp_path / "base"
    for seed in (1, 2):
        save_lora(save_tiny(base), tmp_path / str(seed), seed=seed)
    variants = [{}, {"quantize": "int8"}, {"quantize": "int4"}, *({"adapter": str(tmp_path / each)} for each in "12")]
    fingerprints = [fingerprint(**settings) for settings in variants]
    assert len(set(fingerprints)) == len(variants)
    assert fingerprint(devices="cpu+cpu", device_map="lm_head=disk", dtype="bfloat16") == fingerprints[0]


def test_int8_does_not_overflow_float16_on_large_activations(tmp_path):
    model = save_tiny(tmp_path, initializer_range=0.05)
    layer = load_model(tmp_path, quantize="int8", dtype="float16").model.model.layers[0].mlp.up_proj
    outliers = torch.full((1, layer.in_features), 2000.0)  # as real models have, in a few channels
    with torch.inference_mode():
        expected = model.model.layers[0].mlp.up_proj(outliers)
        assert (layer(outliers.half()) - expected).norm() < 0.02 * expected.norm()
    assert type(layer.weight).__name__ == "Int8Tensor"


def test_an_adapter_saved_with_its_bases_config_is_still_an_adapter(tmp_path):
    save_tiny(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = save_lora(base, tmp_path / "lora")
    base.config.save_pretrained(tmp_path / "lora")
    assert answer(tmp_path / "lora") == greedy(adapted, PROMPT, 15)


def test_a_ready_quantised_checkpoint_does_not_overflow_float16_either(tmp_path):
    save_tiny(tmp_path, initializer_range=0.05)
    config = TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, dtype="float16")
    model.save_pretrained(tmp_path)
    layer = load_model(tmp_path, dtype="float16").model.model.layers[0].mlp.up_proj
    with torch.inference_mode():
        assert layer(torch.full((1, layer.in_features), 2000.0).half()).isfinite().all()
