"""The tested architectures: each one's runner, and a tiny config that keeps what is unusual about it."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from tests.support.models import TINY
from tests.support.tokenizers import BOS, EOS, VOCAB_SIZE, sentencepiece_tokenizer

WINDOW = 24
PAGED, PER_SEQUENCE = "paged", "per-sequence"


class Architecture(NamedTuple):
    model_type: str
    runner: str
    config: dict
    reason: str = ""  # words that /status must give


def paged(model_type, **config):
    return Architecture(model_type, PAGED, TINY | config)


def per_sequence(model_type, reason, **config):
    return Architecture(model_type, PER_SEQUENCE, TINY | config, reason)


IDS = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONGROPE = {
    "original_max_position_embeddings": 32,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}
GEMMA_4 = MIXED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 16,
    "tie_word_embeddings": False,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
HYBRID = ["linear_attention", "full_attention"]
DELTA_NET = {"layer_types": HYBRID, "head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 64}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BATCHED = "in chunks, and decoding is batched$"

# fmt: off
ARCHITECTURES = {
    "Llama": paged("llama"),
    "Llama with dynamic RoPE": paged("llama", rope_parameters={"rope_type": "dynamic", "factor": 4.0}),
    "Mistral": paged("mistral", sliding_window=WINDOW),
    "Mixtral": paged("mixtral", **EXPERTS),
    "Qwen2": paged("qwen2"),
    "Qwen2-MoE": paged(
        "qwen2_moe", use_sliding_window=True, shared_expert_intermediate_size=32, **MIXED, **QWEN_EXPERTS,
    ),
    "Qwen3": paged("qwen3", head_dim=32),
    "Qwen3-MoE": paged("qwen3_moe", **QWEN_EXPERTS),
    "Gemma 2": paged("gemma2", attn_logit_softcapping=2.0, query_pre_attn_scalar=8, tie_word_embeddings=False, **MIXED),
    "Gemma 3": paged("gemma3_text", query_pre_attn_scalar=16, tie_word_embeddings=False, **MIXED),
    "Gemma 3 with vision": Architecture("gemma3", PAGED, {
        "text_config": TINY | MIXED | {"query_pre_attn_scalar": 16},
        "vision_config": VISION,
        "mm_tokens_per_image": 4, "initializer_range": 0.2, "tie_word_embeddings": False,
    }),
    "Gemma 4": paged("gemma4_text", **GEMMA_4),
    "LLaVA": Architecture("llava", PAGED, {"text_config": TINY | {"model_type": "llama"}, "vision_config": VISION}),
    "Phi-3": paged("phi3"),
    "PhiMoE": paged("phimoe", sliding_window=WINDOW, **EXPERTS),
    "OPT": paged("opt", ffn_dim=96, word_embed_proj_dim=64, init_std=0.2),
    "GPT-2": paged("gpt2", scale_attn_by_inverse_layer_idx=True),
    "GPT-NeoX": paged("gpt_neox"),
    "GLM": paged("glm", head_dim=16),
    "GLM-4": paged("glm4", head_dim=16),
    "gpt-oss": paged("gpt_oss", **MIXED, **EXPERTS),
    "Granite": paged("granite", attention_multiplier=0.5),
    "OLMo 2": paged("olmo2"),
    "DeepSeek-V3": paged("deepseek_v3", **LATENT, n_group=1, topk_group=1, first_k_dense_replace=1),
    "GLM-4.7-Flash": paged("glm4_moe_lite", **LATENT | {"qk_rope_head_dim": 16, "v_head_dim": 24}),
    "Qwen3-Next": paged("qwen3_next", **DELTA_NET, shared_expert_intermediate_size=32, **QWEN_EXPERTS),
    "Qwen3.5": Architecture("qwen3_5", PAGED, {
        "text_config": TINY | DELTA_NET | {"head_dim": 32, "rope_parameters": {"mrope_section": [2, 1, 1]}},
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 64},
    }),
    "Nemotron-H": paged(
        "nemotron_h", layers_block_type=["linear_attention", "full_attention", "mlp", "linear_attention"], head_dim=16,
        ssm_state_size=16, mamba_num_heads=4, mamba_head_dim=32, n_groups=2, chunk_size=16, time_step_min=1e-9,
    ),
    "Granite 4": paged(
        "granitemoehybrid", layer_types=HYBRID, mamba_n_heads=8, mamba_d_head=16, mamba_d_state=16, mamba_chunk_size=16,
        shared_intermediate_size=32, tie_word_embeddings=False, **EXPERTS,
    ),
    "Falcon-H1": paged(
        "falcon_h1", mamba_d_ssm=32, mamba_n_heads=4, mamba_d_head=8, mamba_d_state=8, mamba_chunk_size=16, head_dim=16,
    ),
    "LFM2": paged("lfm2", layer_types=["conv", "full_attention"], conv_bias=True, tie_word_embeddings=False),
    "Phi-3 with LongRoPE": per_sequence("phi3", "LongRoPE.*read whole, and decoding is batched$", **LONGROPE),
    "Llama 4": per_sequence(
        "llama4_text", "chunked_attention.*equal lengths", head_dim=16, attention_chunk_size=WINDOW, floor_scale=40,
        attn_scale=2.0, no_rope_layers=[1, 0], intermediate_size_mlp=96, **EXPERTS,
    ),
    "Jamba": per_sequence(
        "jamba", "place in the batch.*decoding is batched$", attn_layer_period=2, attn_layer_offset=1,
        num_experts=2, mamba_d_state=8, use_mamba_kernels=False,
    ),
    "Mamba": per_sequence("mamba", "no attention.*decoding is batched$", state_size=8, tie_word_embeddings=False),
    "BLOOM": per_sequence("bloom", f"AttentionInterface.*{BATCHED}", tie_word_embeddings=False),
    "T5": Architecture("t5", PER_SEQUENCE, IDS | {
        "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0,
        "feed_forward_proj": "gated-gelu", "initializer_factor": 2.0,
    }, "encoder-decoder.*decoding is batched$"),
    "T5Gemma": Architecture("t5gemma", PER_SEQUENCE, IDS | {
        "encoder": TINY | MIXED, "decoder": TINY | MIXED | {"cross_attention_hidden_size": 64},
        "initializer_range": 0.2, "tie_word_embeddings": False,
    }, "encoder-decoder.*decoding is batched$"),
    "BART": Architecture("bart", PER_SEQUENCE, IDS | {
        "d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96,
        "init_std": 0.15, "scale_embedding": True, "tie_word_embeddings": False, "decoder_start_token_id": EOS,
        "forced_eos_token_id": None,
    }, "encoder-decoder.*equal lengths"),
    "Remote code": Architecture("remote", PER_SEQUENCE, {}, f"remote code.*{BATCHED}"),
}
# fmt: on


def save(folder, name, **changes):
    """Write a random model and a tokenizer to `folder`, and return the model, with eager attention."""
    model_type, _, config, _ = ARCHITECTURES[name]
    folder.mkdir(exist_ok=True)
    if model_type == "remote":
        shutil.copy(Path(__file__).with_name("remote_model.py"), folder)
        classes = {"AutoConfig": "remote_model.ToyConfig", "AutoModelForCausalLM": "remote_model.ToyForCausalLM"}
        stated = {"model_type": "toy", "auto_map": classes, **IDS, **changes}
        (folder / "config.json").write_text(json.dumps(stated))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    else:
        config = AutoConfig.for_model(model_type, **json.loads(json.dumps(config | changes)))  # it alters its input
    torch.manual_seed(0)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    auto = AutoModelForImageTextToText if model_type == "llava" else auto
    model = auto.from_config(config, attn_implementation="eager", trust_remote_code=model_type == "remote").eval()
    if model_type == "bart":
        model.generation_config.forced_bos_token_id = 7
    model.save_pretrained(folder)
    sentencepiece_tokenizer().save_pretrained(folder)
    return model
