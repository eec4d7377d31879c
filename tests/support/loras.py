"""Random LoRA adapters, saved by PEFT, and PEFT's own answers with them."""

import copy
import warnings

import torch
from peft import LoraConfig, get_peft_model

from tests.support.engines import request, run


def save_lora(model, folder, seed=0, size=0.1, **config):
    """Returns a copy of the model with the adapter on it, unmerged."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # of Conv1D's order, tied heads and saved embeddings
        config = LoraConfig(**{"target_modules": "all-linear", "r": 8, "lora_alpha": 12} | config)
        adapted = get_peft_model(copy.deepcopy(model), config).eval()
        for name, weight in adapted.named_parameters():
            if "lora_B" in name:  # which starts at zero
                weight.data.normal_(std=size)
        adapted.save_pretrained(folder)
    return adapted


def asking(service, name, prompt, count, **fields):
    """A request for the adapter of that name, or with None for the base model."""
    digest = service.handshake.adapters[name].digest if name else ""
    return request(prompt, count, adapter=digest, **fields)


def answers(service, *requests):
    return run(service.engine, *requests, adapters=service.adapters)


@torch.inference_mode()
def error(model, asked, event):
    """How far the logprobs of an answer's tokens, and of its prompt's if it has them, are from the model's."""
    assert "error" not in event, event
    tokens = torch.tensor([asked.prompt + event["ids"]])
    expected = model(input_ids=tokens).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
    served = torch.tensor([value for value, _ in [*event.get("prompt_logprobs", ()), *event["logprobs"]]])
    return float((served - expected[-len(served) :]).abs().max())
