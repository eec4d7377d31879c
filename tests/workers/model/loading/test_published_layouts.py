"""Tiny FP8 checkpoints under the names and layouts of published ones, against transformers with the same values."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.architectures import DELTA_NET, GEMMA_4, VISION
from tests.support.devices import load_model
from tests.support.models import TINY, random_prompt
from tests.support.tokenizers import sentencepiece_tokenizer
from tests.support.vision import FAMILIES, GRID, QWEN_TOWER
from workers.model import experts

BLOCK = 16
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 48}
CONFIGS = {
    "qwen3_vl_moe": {
        "text_config": TINY | GRID | MOE,
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
    "qwen3_5_moe": {
        "text_config": TINY | DELTA_NET | GRID | MOE | {"shared_expert_intermediate_size": 32},
        "vision_config": QWEN_TOWER,
    },
    "gemma4": {
        "text_config": TINY | GEMMA_4 | GEMMA_MOE,
        "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4},
    },
    "gemma3": FAMILIES["gemma3"][0],
    "mistral3": FAMILIES["mistral3"][0],
    "deepseek_v3": TINY | ROUTED | LATENT | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
}
ROUNDED = re.compile(r"^(?!.*(vision|visual)).*layers\..*(_proj\w*\.weight|experts\.\w+_proj)$")


def apart(name, stack):
    """A stack's matrices, as a tool that only knows linear layers saves them."""
    owner, _, kind = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    return {
        f"{owner}.{at}.{part}.weight": each
        for at, matrix in enumerate(stack)
        for part, each in zip(parts, matrix.chunk(len(parts)), strict=True)
    }


def save(folder, model_type, layout, rounded=ROUNDED):
    """Returns the model. Its weights are such that FP8 holds them exactly, with a scale for each block."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[model_type]))
    auto = AutoModelForImageTextToText if "vision_config" in CONFIGS[model_type] else AutoModelForCausalLM
    model = auto.from_config(config).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        if ROUNDED.search(name):
            tensor.copy_((torch.randn(tensor.shape) / 8).clamp(-0.4, 0.4).mul(32).round() / 32)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    if layout != "saved":
        tensors = {name: each for name, each in tensors.items() if ".experts." not in name}
        for name, stack in model.named_parameters():
            if ".experts." in name:
                stack = stack.mT if layout == "transposed" else stack
                tensors |= apart(name, stack) if layout == "apart" else {name: stack}
    for name in filter(rounded.search, list(tensors)):
        *count, outputs, inputs = tensors[name].shape
        scales = 2.0 ** -torch.randint(6, (*count, -(-outputs // BLOCK), -(-inputs // BLOCK)))
        each = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :outputs, :inputs]
        tensors |= {name: (tensors[name] / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        tensors[f"{name}_activation_scale" if count else name.replace(".weight", ".activation_scale")] = torch.ones(())
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")
    stated = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | stated))
    sentencepiece_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        ("qwen3_vl_moe", "transposed"),
        ("qwen3_vl_moe", "apart"),
        ("qwen3_5_moe", "apart"),
        ("qwen3_5_moe", "stacked"),
        ("gemma4", "apart"),
        ("gemma3", "saved"),
        ("mistral3", "saved"),
        ("deepseek_v3", "apart"),
    ],
)
def test_it_stays_packed_and_gives_the_same_logits(tmp_path, model_type, layout):
    original, prompt = save(tmp_path, model_type, layout), torch.tensor([random_prompt(12)])
    loaded = load_model(tmp_path)
    with torch.inference_mode():
        assert_close(loaded.model(prompt, use_cache=False).logits, original(prompt).logits, atol=1e-4, rtol=0)
    assert loaded.deployment.warnings == []
    assert not any(map(experts.is_plain, experts.find(loaded.model).values()))


def test_experts_that_were_saved_apart_in_16_bits(tmp_path):
    original = save(tmp_path, "gemma4", "apart", re.compile(r"layers\.[1-9]\.experts"))
    prompt = torch.tensor([random_prompt(12)])
    with torch.inference_mode():
        logits = load_model(tmp_path).model(prompt, use_cache=False).logits
        assert_close(logits, original(prompt).logits, atol=1e-4, rtol=0)
