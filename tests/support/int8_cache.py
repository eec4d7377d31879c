"""Holds --kv-dtype int8 to transformers, with its keys and values rounded by the definition."""

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from tests.support.attention_cases import rounded
from tests.support.engines import request, run
from tests.support.models import random_prompt

PROMPT = random_prompt(90)
INT8 = {"kv_dtype": "int8", "kv_memory": 2**20, "step_tokens": 40, "max_batch": 2}


def rounding_attention(module, query, key, value, *rest, **options):
    if own := getattr(module, "qk_nope_head_dim", 0):  # `round_cache` has rounded the latent that the rest came from
        key = torch.cat([key[..., :own], rounded(key[..., own:])], -1)
    else:
        key, value = rounded(key), rounded(value)
    return eager_attention_forward(module, query, key, value, *rest, **options)


AttentionInterface.register("rounding", rounding_attention)
AttentionMaskInterface.register("rounding", eager_mask)


def round_cache(model):
    """Make a model round what its decoder would cache."""
    has_tower = hasattr(model.config, "vision_config")
    model.set_attn_implementation({"": "rounding", "text_config": "rounding"} if has_tower else "rounding")
    for name, module in model.named_modules():
        if name.endswith("kv_a_layernorm"):
            module.register_forward_hook(lambda module, inputs, latent: rounded(latent))


def scores(service):
    (event,) = run(service.engine, request(PROMPT, 1, score_prompt=True))
    return torch.tensor([own for own, _ in event["prompt_logprobs"]])


@torch.inference_mode()
def own_scores(model, attention):
    model.set_attn_implementation(attention)
    return model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]


def assert_rounded(model, found):
    """Not exactly, since a number that lies between two levels can go to either."""
    expected = own_scores(model, "rounding")
    assert (found - expected).abs().mean() < (own_scores(model, "eager") - expected).abs().mean() / 4
