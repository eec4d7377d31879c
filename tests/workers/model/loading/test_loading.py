"""Real loads of tiny models: offload, old and broken checkpoints, and remote code."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.devices import load_model
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.common.errors import StartupError
from workers.model import loading

PROMPTS = [random_prompt(length, seed=length) for length in (3, 40)]


def assert_same_tokens(service, model):
    events = run(service.engine, *(request(prompt, 10) for prompt in PROMPTS))
    assert [event["ids"] for event in events] == [greedy(model, prompt, 10) for prompt in PROMPTS]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("device_map", "tied", "on_disk"),
    [
        ("model.layers.1=disk", False, "model.layers.1"),
        ("=disk,model.layers.0=cpu", False, "model.embed_tokens, model.layers.1, model.norm, lm_head"),
        ("=disk,model.layers=cpu", True, "model.embed_tokens, model.norm, lm_head"),
        ("model.layers=disk,lm_head=disk", True, "model.layers.0-1"),
    ],
)
def test_a_cpu_and_disk_split_gives_the_same_tokens(tmp_path, device_map, tied, on_disk):
    model = save_tiny(tmp_path, tie_word_embeddings=tied)
    service = start_service(tmp_path, device_map=device_map, devices="cpu+cpu")
    assert_same_tokens(service, model)
    deployment = service.handshake.deployment
    assert (deployment.device_map["model.layers.1"] == "disk") == ("layers=cpu" not in device_map)
    assert f"WARNING: OFFLOADED TO DISK: {on_disk}. " in "\n".join(deployment.describe("tiny", "cpu", 512))
    assert service.engine.scheduler.stages == 1


def test_offloaded_modules_run_where_the_plan_says_whichever_gpu_accelerate_took(tmp_path, monkeypatch):
    model = save_tiny(tmp_path)
    read = loading._read

    def read_for_another_device(*args):
        loaded = read(*args)
        modules = [loaded, *loaded.model.layers[1].modules()]
        for hook in (module._hf_hook for module in modules if hasattr(module, "_hf_hook")):
            hook.execution_device = "meta"
            if hook.offload:
                hook.weights_map.dataset.device = "meta"
        return loaded

    monkeypatch.setattr(loading, "_read", read_for_another_device)
    assert_same_tokens(start_service(tmp_path, device_map="model.layers.1=disk"), model)
    assert not hasattr(load_model(tmp_path, device_map="model.layers.1=disk").model, "_hf_hook")


def test_offloaded_weights_are_not_in_memory_and_are_reported(tmp_path):
    model = save_tiny(tmp_path)
    loaded = load_model(tmp_path, device_map="model.layers.1=disk")
    assert all(each.is_meta == (".1." in name) for name, each in loaded.model.named_parameters())
    cpu, disk = loaded.deployment.placement
    assert disk.weight_bytes == 4 * sum(each.numel() for each in model.model.layers[1].parameters())
    assert cpu.weight_bytes + disk.weight_bytes == model.get_memory_footprint() < cpu.used_bytes


@pytest.mark.parametrize(
    "device_map", [None, "model.decoder.embed_tokens=disk,lm_head=disk,model.decoder.layers.1=disk"]
)
def test_opt_in_a_legacy_bin_with_no_chat_template(tmp_path, device_map):
    """Inputs go where the embeddings run: not to `model.device`, which here is meta, nor to the default device."""
    model = save_tiny(tmp_path, "opt", ffn_dim=96, word_embed_proj_dim=32, init_std=0.2)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "chat_template.jinja").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    sentencepiece_tokenizer(chat_template=None).save_pretrained(tmp_path)
    service = start_service(tmp_path, device_map=device_map)
    assert service.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "User: Hi\n"
    with torch.device("meta"):
        events = run(service.engine, *(request(prompt, 10) for prompt in PROMPTS))
    assert [event["ids"] for event in events] == [greedy(model, prompt, 10) for prompt in PROMPTS]


def test_a_weight_left_on_the_wrong_device_stops_the_start(tmp_path, monkeypatch):
    save_tiny(tmp_path)
    read = loading._read

    def read_and_misplace(*args):
        model = read(*args)
        model.model.norm.to("meta")
        return model

    monkeypatch.setattr(loading, "_read", read_and_misplace)
    with pytest.raises(StartupError, match=r"model\.norm\.weight was loaded on meta instead of cpu"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("device_map", "complaint"),
    [
        ("model.layer.1=disk", r"no module 'model.layer.1'. Did you mean 'model.layers.1'\?.*model.layers.0-1"),
        ("model.layers.1.mlp=disk", "inside model.layers.1"),
    ],
)
def test_a_wrong_module_is_named(tmp_path, device_map, complaint):
    save_tiny(tmp_path)
    with pytest.raises(StartupError, match=complaint):
        load_model(tmp_path, device_map=device_map)


@pytest.mark.parametrize("replacement", [{}, {"model.norm.weight": torch.ones(7)}])
def test_missing_or_misshapen_weights_are_refused(tmp_path, replacement):
    save_tiny(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in weights.items() if name != "model.norm.weight"}
    save_file(kept | replacement, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"model\.norm\.weight, so they would be random"):
        load_model(tmp_path)


def test_an_unknown_quantisation_is_refused(tmp_path):
    save_tiny(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "homemade"})
    with pytest.raises(StartupError, match="can't read 'homemade'"):
        load_model(tmp_path)


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
{extra}
class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def save_remote(folder, extra=""):
    model = save_tiny(folder)
    (folder / "own.py").write_text(REMOTE_CODE.format(extra=extra))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, model_type="own", auto_map=auto_map, transformers_version="4.27.1")
    return model


def test_remote_code_runs_only_when_trusted(tmp_path):
    ran = tmp_path / "ran"
    model = save_remote(tmp_path, f"open({str(ran)!r}, 'w').close()")
    with pytest.raises(StartupError, match="if you trust it add --trust-remote-code"):
        load_model(tmp_path)
    assert not ran.exists()
    assert_same_tokens(start_service(tmp_path, trust_remote_code=True), model)
    assert ran.exists()


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        ("from transformers import LongGone", r"does not fit transformers 5.*ImportError at own.py:3.*4\.27\.1"),
        ("import no_such_package", "needs a package that is not installed.*no_such_package"),
    ],
)
def test_remote_code_that_cannot_run_is_explained(tmp_path, extra, complaint):
    save_remote(tmp_path, extra)
    with pytest.raises(StartupError, match=complaint):
        load_model(tmp_path, trust_remote_code=True)
