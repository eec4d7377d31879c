"""Tiny random models, and transformers' own answers to compare with."""

import copy
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tokenizers import BOS, EOS, VOCAB_SIZE, sentencepiece_tokenizer
from workers.checkpoint.quantized import round_to
from workers.model import experts

TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
    "initializer_range": 0.2,  # with the usual 0.02 attention is flat, and a wrong mask would change no token
}


def save_tiny(folder, model_type="llama", seed=0, **config):
    """Write a random model and a tokenizer to `folder`, and return the model."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | config)).eval()
    model.save_pretrained(folder)
    sentencepiece_tokenizer().save_pretrained(folder)
    return model


def with_rounded_weights(module, scheme):
    """A copy of a module of experts, still transformers' own, with the values that quantising leaves of its weights."""
    module = copy.deepcopy(module).requires_grad_(False)
    for name in experts.stack_names(module):
        for matrix in experts.matrices(module, name):
            matrix.copy_(round_to(scheme, matrix).values())
    return module


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 330), k=length)


def greedy(model, prompt, count, **options):
    """The ids that `generate()` adds. It runs past an EOS, unless `eos_token_id` is given."""
    ids = torch.tensor([prompt], device=model.device)
    options = {"eos_token_id": None, "pad_token_id": 0, "do_sample": False, **options}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
