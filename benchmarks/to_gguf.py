"""Writes a SmolLM2 model as GGUF in float16, so that llama.cpp can run the same weights."""

import json
import sys
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    ids = range(len(tokenizer))
    kinds = [gguf.TokenType.CONTROL if at in tokenizer.added_tokens_decoder else gguf.TokenType.NORMAL for at in ids]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types(kinds)
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def convert(name: str, target: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    tokenizer, config = AutoTokenizer.from_pretrained(name), model.config
    writer = gguf.GGUFWriter(target, "llama")
    sizes = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "rope.dimension_count": config.head_dim,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    add_tokenizer(writer, tokenizer)

    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():  # a tied head is listed once, as llama.cpp wants
        weight = parameter.detach()
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        array = (weight.float() if weight.ndim == 1 else weight).contiguous().numpy()
        writer.add_tensor(renamed.get_name(key, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*sys.argv[1:])
