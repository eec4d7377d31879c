"""The architectures that Baton reads from GGUF, each with the config that transformers would have for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf.gguf_config_mapping import get_gguf_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from workers.checkpoint.gguf.header import Header
from workers.checkpoint.quantized.weight import Unsupported

Config = dict[str, Any]
# Of Llama 3.1 and later. A file has only what they come to, for each frequency.
LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@dataclass(frozen=True)
class Facts:
    """A file's metadata, by the keys that follow its architecture's name."""

    header: Header
    numbers: Callable[[str], list[float] | None]  # a small tensor's, if the file has it and is on this machine

    def __getitem__(self, key: str) -> Any:
        return self.header.values[f"{self.header.values['general.architecture']}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.values.get(f"{self.header.values['general.architecture']}.{key}", default)

    def has(self, tensor: str) -> bool:
        return tensor in self.header.tensors

    @property
    def head_size(self) -> int:
        return int(self.get("attention.key_length") or self["embedding_length"] // self["attention.head_count"])


def _dense(facts: Facts, model_type: str, **own: Any) -> Config:
    """What most decoders have, under Llama's names."""
    names = GGUF_CONFIG_MAPPING["llama"].items()
    stated = {name: value for key, name in names if name != "rope_theta" and (value := facts.get(key)) is not None}
    shared = {"model_type": model_type, "head_dim": facts.head_size, "attention_bias": facts.has("blk.0.attn_q.bias")}
    rope = own.get("rope_parameters") or _rope(facts)
    return {"num_key_value_heads": facts["attention.head_count"]} | stated | shared | own | {"rope_parameters": rope}


def _rope(facts: Facts) -> Config:
    base = {"rope_type": "default", "rope_theta": facts.get("rope.freq_base", 10000.0)}
    if (turned := facts.get("rope.dimension_count", facts.head_size)) != facts.head_size:
        base["partial_rotary_factor"] = turned / facts.head_size
    return base | _scaling(facts, base["rope_theta"])


def _scaling(facts: Facts, theta: float) -> Config:
    factor = facts.get("rope.scaling.factor", facts.get("rope.scale_linear")) or 1.0
    kind = facts.get("rope.scaling.type", "linear")
    trained = {"original_max_position_embeddings": facts.get("rope.scaling.original_context_length")}
    if divisors := facts.numbers("rope_freqs.weight"):
        return _llama3(divisors, theta)
    if facts.has("rope_factors_long.weight"):
        ones = [1.0] * (facts["rope.dimension_count"] // 2)
        factors = {f"{each}_factor": facts.numbers(f"rope_factors_{each}.weight") or ones for each in ("long", "short")}
        return {"rope_type": "longrope", **factors, **trained}
    if kind == "none" or factor == 1:
        return {}
    if kind == "yarn":
        names = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}
        tuned = {name: value for name, key in names.items() if (value := facts.get(f"rope.scaling.{key}"))}
        return {"rope_type": kind, "factor": factor, **trained, **tuned}
    if kind != "linear":
        raise Unsupported(f"{kind} scaling of its positions")
    return {"rope_type": kind, "factor": factor}


def _llama3(divisors: list[float], theta: float) -> Config:
    factor = max(divisors)
    for place, divisor in enumerate(divisors):
        turns = 8192 / (2 * math.pi * theta ** (place / len(divisors)))
        kept = min(max((turns - 1) / 3, 0), 1)
        if not math.isclose(1 / divisor, kept + (1 - kept) / factor, rel_tol=1e-3):
            raise Unsupported("rotary frequencies that are not scaled as Llama 3's are")
    return LLAMA3 | {"factor": factor}


def _llama(facts: Facts) -> Config:
    """Also Mistral and Mixtral, which llama.cpp runs with no window."""
    if experts := facts.get("expert_count"):
        return _dense(facts, "mixtral", num_local_experts=experts, num_experts_per_tok=facts["expert_used_count"])
    return _dense(facts, "llama", mlp_bias=facts.has("blk.0.ffn_up.bias"))


def _mistral3(facts: Facts) -> Config:
    if (beta := facts.get("attention.temperature_scale")) is None:
        return _dense(facts, "mistral", sliding_window=None)
    scales = {"llama_4_scaling_beta": beta, "mscale": 1.0, "mscale_all_dim": facts["rope.scaling.yarn_log_multiplier"]}
    return _dense(facts, "ministral3", sliding_window=None, rope_parameters=_rope(facts) | scales)


def _granite(facts: Facts) -> Config:
    names = {"attention_multiplier": "attention.scale", "embedding_multiplier": "embedding_scale",
             "residual_multiplier": "residual_scale", "logits_scaling": "logit_scale"}  # fmt: skip
    return _dense(facts, "granite", **{name: facts[key] for name, key in names.items()})


def _phi3(facts: Facts) -> Config:
    trained = facts.get("rope.scaling.original_context_length", facts["context_length"])
    window = facts.get("attention.sliding_window") or None
    return _dense(facts, "phi3", sliding_window=window, original_max_position_embeddings=trained)


def _qwen_moe(facts: Facts, model_type: str, **own: Any) -> Config:
    counts = {"num_experts": facts["expert_count"], "num_experts_per_tok": facts["expert_used_count"]}
    return _dense(facts, model_type, moe_intermediate_size=facts["expert_feed_forward_length"], **counts, **own)


def _qwen2_moe(facts: Facts) -> Config:
    return _qwen_moe(facts, "qwen2_moe", shared_expert_intermediate_size=facts["expert_shared_feed_forward_length"])


def _qwen3_moe(facts: Facts) -> Config:
    return _qwen_moe(facts, "qwen3_moe", norm_topk_prob=True)


def _gpt_oss(facts: Facts) -> Config:
    counts = {"num_local_experts": facts["expert_count"], "num_experts_per_tok": facts["expert_used_count"]}
    rope = _rope(facts) | {"truncate": False}
    return _dense(facts, "gpt_oss", sliding_window=facts["attention.sliding_window"], rope_parameters=rope, **counts)


def _gemma(facts: Facts, model_type: str, layers_of_27b: int, **own: Any) -> Config:
    """No file says how queries are scaled. Only the largest models do it by another width than their heads'."""
    is_27b = facts["block_count"] == layers_of_27b
    width = facts["embedding_length"] // facts["attention.head_count"] if is_27b else facts.head_size
    caps = {name: facts.get(name) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
    window = facts.get("attention.sliding_window", facts["context_length"])
    return _dense(facts, model_type, query_pre_attn_scalar=width, sliding_window=window, **caps, **own)


def _windowed_rope(facts: Facts, full: Config) -> Config:
    windowed = {"rope_type": "default", "rope_theta": facts.get("rope.freq_base_swa", 10000.0)}
    return {"full_attention": full, "sliding_attention": windowed}


def _gemma3(facts: Facts) -> Config:
    period = 6 if facts.get("attention.sliding_window") else 1
    rope = _windowed_rope(facts, _rope(facts))
    return _gemma(facts, "gemma3_text", 62, sliding_window_pattern=period, rope_parameters=rope)


def _gemma4(facts: Facts) -> Config:
    windowed, widths, heads = (
        each if isinstance(each, list) else [each] * facts["block_count"]
        for each in map(
            facts.get, ("attention.sliding_window_pattern", "feed_forward_length", "attention.head_count_kv")
        )
    )
    first_full, divisors = windowed.index(False), facts.numbers("rope_freqs.weight") or [1.0]
    turned = divisors.count(1) / len(divisors)  # the others are divided by so much that they stand still
    full = {"rope_type": "proportional", "rope_theta": facts["rope.freq_base"], "partial_rotary_factor": turned}
    per_layer = facts.header.tensors.get("per_layer_token_embd.weight")
    return _dense(
        facts,
        "gemma4_text",
        rope_parameters=_windowed_rope(facts, full),
        layer_types=["sliding_attention" if each else "full_attention" for each in windowed],
        sliding_window=facts["attention.sliding_window"],
        head_dim=facts["attention.key_length_swa"],
        global_head_dim=facts.head_size,
        num_key_value_heads=heads[0],
        num_global_key_value_heads=heads[first_full],
        attention_k_eq_v=not facts.has(f"blk.{first_full}.attn_v.weight"),
        num_kv_shared_layers=facts.get("attention.shared_kv_layers", 0),
        intermediate_size=widths[0],
        use_double_wide_mlp=widths[-1] != widths[0],
        hidden_size_per_layer_input=facts.get("embedding_length_per_layer_input", 0),
        vocab_size_per_layer_input=per_layer.shape[0] if per_layer else 0,
        final_logit_softcapping=facts.get("final_logit_softcapping"),
        enable_moe_block=bool(facts.get("expert_count")),
        num_experts=facts.get("expert_count"),
        top_k_experts=facts.get("expert_used_count"),
        moe_intermediate_size=facts.get("expert_feed_forward_length"),
    )


def _as_transformers_has_it(facts: Facts) -> Config:
    config: Config = get_gguf_config(facts.header.values | {"tokenizer.ggml.tokens": 0}, tuple(facts.header.tensors))
    config["rope_parameters"] |= _scaling(facts, config["rope_parameters"]["rope_theta"])
    return config


class Architecture(NamedTuple):
    """How to get a config, and what llama.cpp's converter did to the weights."""

    config: Callable[[Facts], Config]
    pairs_rotary: bool = False  # it put the halves of each query and key head side by side
    adds_one: bool = False  # to the norms' weights
    interleaved: bool = False  # the model alternates its experts' gate and up rows, and keeps the stacks transposed


ARCHITECTURES = {
    "llama": Architecture(_llama, pairs_rotary=True),
    "mistral3": Architecture(_mistral3, pairs_rotary=True),
    "granite": Architecture(_granite, pairs_rotary=True),
    "smollm3": Architecture(lambda facts: _dense(facts, "smollm3"), pairs_rotary=True),
    "phi3": Architecture(_phi3),
    "qwen2": Architecture(lambda facts: _dense(facts, "qwen2")),
    "qwen2moe": Architecture(_qwen2_moe),
    "qwen3": Architecture(lambda facts: _dense(facts, "qwen3")),
    "qwen3moe": Architecture(_qwen3_moe),
    # Their text models. Without pictures the three axes of a position agree, and turn as one does.
    "qwen2vl": Architecture(lambda facts: _dense(facts, "qwen2")),
    "qwen3vl": Architecture(lambda facts: _dense(facts, "qwen3")),
    "qwen3vlmoe": Architecture(_qwen3_moe),
    "qwen35": Architecture(_as_transformers_has_it, adds_one=True),
    "qwen35moe": Architecture(_as_transformers_has_it, adds_one=True),
    "gemma2": Architecture(lambda facts: _gemma(facts, "gemma2", 46), adds_one=True),
    "gemma3": Architecture(_gemma3, adds_one=True),
    "gemma4": Architecture(_gemma4),
    "gpt-oss": Architecture(_gpt_oss, interleaved=True),
    "lfm2": Architecture(_as_transformers_has_it),
}


def config_of(facts: Facts) -> Config:
    """Raises Unsupported, or KeyError for a file that lacks a key or a tensor."""
    values, tensors = facts.header.values, facts.header.tensors
    if (kind := values.get("general.type", "model")) != "model":
        raise Unsupported(f"no model, but weights of the type {kind}")
    if (name := values["general.architecture"]) not in ARCHITECTURES:
        raise Unsupported(f"the architecture {name}")
    if facts.get("pooling_type") or facts.get("attention.causal") is False:
        raise Unsupported("an embedding model")
    config = ARCHITECTURES[name].config(facts)
    ids = {"bos": "bos", "eos": "eos", "pad": "padding"}
    return config | {
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": not facts.has("output.weight"),
        **{f"{name}_token_id": values.get(f"tokenizer.ggml.{key}_token_id") for name, key in ids.items()},
    }
