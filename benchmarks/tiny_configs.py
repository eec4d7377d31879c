"""A tiny config for any architecture in transformers: its defaults, shrunk, with a layer of each kind that it has."""

import copy
from typing import Any

from transformers import CONFIG_MAPPING

from tests.support.tokenizers import BOS, EOS, VOCAB_SIZE

WINDOW = 24
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff ffn_hidden_size d_ff "
    "intermediate_size_mlp dense_intermediate_size",
    64: "hidden_size n_embd d_model emb_dim embed_dim dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    WINDOW: "sliding_window window_size attention_chunk_size attention_window_size sliding_window_size "
    "keep_window_size floor_scale log_scaling_n_floor rel_extent local_attention local_attention_window_len",
    16: "head_dim d_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim mamba_d_state state_size "
    "ssm_state_size chunk_size mamba_chunk_size index_topk indexer_budget block_size "
    "index_n_heads indexer_n_heads",  # with few of these, many scores are 0, and ties decide which keys are seen
    8: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads rotary_dim "
    "index_block_size zero_expert_num",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads linear_num_value_heads linear_num_heads",
    2: "num_experts_per_tok num_experts_per_token moe_top_k moe_topk moe_k top_k_experts linear_num_key_heads",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
ALWAYS = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0, "is_decoder": True}
ALWAYS |= {"initializer_range": 0.15, "init_std": 0.15}  # with the usual 0.02, attention is too flat to show a fault

# What the rules above get wrong, by the type of the config.
HEADS = {"head_dim": 16, "num_key_value_heads": 2}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARED_KV["layer_types"] = ["sliding_attention", "full_attention"] * 2
ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
ASSISTANT = SHARED_KV | {"num_kv_shared_layers": 4, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
OWN: dict[str, dict[str, Any]] = {
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1], "mamba_d_head": 16},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "dots1": EXPERTS,
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "emu3": {"vocabulary_map": {"<image>": 380, "<|extra_200|>": 381}},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 16},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": SHARED_KV | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": SHARED_KV | {"global_head_dim": 32},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": HEADS,
    "hunyuan_v1_moe": HEADS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_layers": None,
        "index_pool_size": 16,
        "index_compression": 4,
        "index_num_local_tokens": 8,
        "index_num_sink_tokens": 2,
        "mlp_only_layers": [0],
    },
    "lfm2": {"num_hidden_layers": 2, "full_attn_idxs": [1], "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "ministral": HEADS,
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "nemotron": HEADS,
    "qwen4_exp_text": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": (16, 48), "axial_pos_shape": (16, 16), "attn_layers": ["local"] * 2},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": ZAMBA | {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type: str) -> Any:
    kind = CONFIG_MAPPING[model_type]
    if model_type == "gemma4_assistant":  # its own defaults are refused
        return kind(text_config=_shrunk(CONFIG_MAPPING["gemma4_text"]()) | ASSISTANT | {"model_type": "gemma4_text"})
    return kind(**_shrunk(kind()))


def _shrunk(config: Any) -> dict[str, Any]:
    usual = vars(config)
    values = {name: size for name, size in SMALL.items() if type(usual.get(name)) is int and usual[name] > 0}
    values |= {name: value for name, value in ALWAYS.items() if name in usual}
    if 0 < (usual.get("num_key_value_heads") or 0) < (usual.get("num_attention_heads") or 0):
        values["num_key_value_heads"] = 2
    for name in [name for name in LAYER_COUNTS if type(usual.get(name)) is int]:
        lists = {key: each for key, each in usual.items() if isinstance(each, list) and len(each) == usual[name]}
        kinds = [repr(layer) for layer in zip(*lists.values(), strict=True)] or [""] * usual[name]
        kept = sorted({*sorted(map(kinds.index, set(kinds)))[:4], len(kinds) - 1})
        values |= {name: len(kept)} | {key: [each[index] for index in kept] for key, each in lists.items()}
    for name in config.sub_configs:
        if (part := usual.get(name)) is not None:
            values[name] = _shrunk(part) | {"model_type": part.model_type}
    return values | copy.deepcopy(OWN.get(config.model_type, {}))
