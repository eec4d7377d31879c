"""A loaded model no longer depends on its files, however it was loaded."""

import gc
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torchao.quantization import Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM, TorchAoConfig

from tests.support.engines import request, run, start_service
from tests.support.models import random_prompt, save_tiny

pytestmark = pytest.mark.slow

CASES = {
    "packed": {},
    "eager": {"eager": True},
    "per-sequence": {"runner": "per-sequence"},
    "tied": {},
    "pickle": {},
    "quantize": {"quantize": "int8"},
    "ready-quantised": {},
    "adapter": {},
    "disk": {"device_map": "model.layers.1=disk,lm_head=disk"},
    "tied on disk": {"device_map": "model.embed_tokens=disk,lm_head=disk"},
}


def save(folder, case):
    model = save_tiny(folder, tie_word_embeddings="tied" in case, attention_bias=True)
    if case == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    if case == "ready-quantised":
        config = TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=config).save_pretrained(folder / "int8")
        for path in (folder / "int8").iterdir():
            path.replace(folder / path.name)
        gc.collect()  # the model that was just quantised still maps the first file
    if case == "adapter":
        config = LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
        get_peft_model(model, config).save_pretrained(folder / "lora", save_embedding_layers=False)
        return {"adapter": str(folder / "lora")}
    return {}


def overwrite(folder):
    for path in [*folder.rglob("*.safetensors"), *folder.rglob("*.bin")]:
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("case", CASES)
def test_answers_stay_the_same_when_the_files_are_written_over(tmp_path, case):
    def answer(salt):
        (event,) = run(service.engine, request(random_prompt(20), 6, logprobs=1, cache_salt=salt))
        return event["ids"], event["logprobs"]

    service = start_service(tmp_path, **CASES[case] | save(tmp_path, case))
    before = answer("before")
    overwrite(tmp_path)
    assert answer("after") == before
    if sys.platform == "linux":  # `cp` first empties a file, which takes even the pages that were written to
        assert f"{tmp_path}/" not in Path("/proc/self/maps").read_text()
