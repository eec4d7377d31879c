"""Random weights in the shapes of real models, with a tokenizer in which every word is one token.

python -m benchmarks.random_models SHAPE FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from gateway.bench.workloads import WORDS

SHAPES = {  # vocabulary, width, MLP width, layers, heads, KV heads; Llama's unless the name says otherwise
    "8b": (128256, 4096, 14336, 32, 32, 8),
    "small": (8192, 512, 1536, 8, 8, 2),
    "qwen3-8b": (151936, 4096, 12288, 36, 32, 8),
    "qwen3-1.7b": (151936, 2048, 6144, 28, 16, 8),
    "qwen3.5-0.8b": (248320, 1024, 3584, 24, 8, 2),
    "qwen3-tiny": (151936, 64, 192, 2, 2, 1),
}
QWEN3_SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}


def make_config(shape: str, **changes: Any) -> Any:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    family = {"model_type": "llama", "max_position_embeddings": 32768}
    if shape.startswith("qwen3.5"):
        family = {"model_type": "qwen3_5_text", "linear_num_value_heads": 16, "tie_word_embeddings": True}
    elif shape.startswith("qwen3"):
        family = {"model_type": "qwen3", "max_position_embeddings": 40960, "head_dim": 128}
        family["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6}
    return AutoConfig.for_model(**dict(zip(names.split(), SHAPES[shape], strict=True)) | family | changes)


def make_model(config: Any, device: str) -> Any:
    """In bfloat16, drawn on the device: a CPU takes minutes over 8 billion weights."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if config.model_type.startswith("qwen3"):
        model.generation_config = GenerationConfig(do_sample=True, **QWEN3_SAMPLING)
    return model


def vocabulary(size: int) -> dict[str, int]:
    words = ["<unk>", "<s>", "</s>", "a", *WORDS]
    words += [f"w{index}" for index in range(len(words), size)]
    return {word: index for index, word in enumerate(words)}


def save(model: Any, folder: str | Path) -> None:
    model.save_pretrained(folder, max_shard_size="4GB")  # a shard passes through RAM whole
    backend = Tokenizer(models.WordLevel(vocabulary(model.config.vocab_size), "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>").save_pretrained(folder)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SHAPES:
        sys.exit(f"Give a shape ({', '.join(SHAPES)}) and a folder.")
    save(make_model(make_config(sys.argv[1]), "cpu"), sys.argv[2])
