"""What a config says that a short probe can't see, because it only shows thousands of tokens in."""

from typing import Any

import torch

from workers.model import cache

ATTENTION_TYPES = {"full_attention", "sliding_attention", "hybrid"}
RECURRENT_TYPES = {"linear_attention", "conv", "hybrid"}
PAGED_LAYER_TYPES = ATTENTION_TYPES | RECURRENT_TYPES | {"mlp", "moe"}
ORIGINAL_LENGTH = "original_max_position_embeddings"


def rope_kinds(config: Any) -> list[dict[str, Any]]:
    """The text model's RoPE parameters. Some have one set for each type of layer."""
    stated = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [each for each in stated.values() if isinstance(each, dict)] or [stated]


def rope_reach(config: Any, stated: int) -> tuple[int, int]:
    """The usual context and the longest, of a model that states this many positions and may scale its RoPE.

    Model cards say to add the scaling to config.json and leave `max_position_embeddings` alone. YaRN says what it
    stretches. Linear scaling doesn't, and some configs have counted it in already, so it must be asked for.
    """
    kinds = rope_kinds(config)
    usual = most = stated
    for each in kinds:
        if each.get("rope_type") == "yarn" and each.get("factor"):
            original = each.get(ORIGINAL_LENGTH, stated)
            most = max(most, int(each["factor"] * original))
            usual = most if stated >= original else usual  # less than that is a limit that someone chose
    if all(each.get("rope_type") == "linear" for each in kinds):
        most = max(most, int(stated * min(each["factor"] for each in kinds)))
    return usual, most


def rope_switch(config: Any, context: int) -> int | None:
    """The length past which LongRoPE turns to other frequencies, for a whole batch at once. None if out of reach.

    Dynamic RoPE does the like only past `max_position_embeddings`, which no context exceeds.
    """
    kinds = [each for each in rope_kinds(config) if each.get("rope_type") == "longrope" or "long_mscale" in each]
    return min((each[ORIGINAL_LENGTH] for each in kinds if each[ORIGINAL_LENGTH] < context), default=None)


def ignores_position_ids(config: Any) -> bool:
    """Whether some layer takes a token's place in the batch for its position, as Llama 4's query scaling does."""
    return bool(getattr(config.get_text_config(), "attn_temperature_tuning", False))


def stated_caches(config: Any) -> list[cache.LayerCache]:
    text = config.get_text_config(decoder=True)
    return cache.from_config(text, getattr(text, "num_hidden_layers", 0), torch.float32)


def shared_window(config: Any) -> int | None:
    """The most tokens that a layer would keep, if every layer has a window."""
    return cache.shared_window(stated_caches(config))


def is_hybrid(config: Any) -> bool:
    return not RECURRENT_TYPES.isdisjoint(getattr(config.get_text_config(), "layer_types", None) or ())


def paged_obstacle(config: Any, context: int) -> str | None:
    """Why the paged runner can't run this model, as far as its config tells."""
    text = config.get_text_config()
    if config.is_encoder_decoder:
        return "it is an encoder-decoder"
    types = set(getattr(text, "layer_types", None) or ())
    if others := types - PAGED_LAYER_TYPES:
        return f"it has layers of type {', '.join(sorted(others))}"
    if types and not types & ATTENTION_TYPES:
        return "it has no attention"
    if any(getattr(each, "attention_chunk_size", None) for each in cache.layer_configs(text)):
        return "it has chunked attention"
    if getattr(text, "alibi", False):
        return "it has ALiBi"
    if ignores_position_ids(config):
        return "it scales queries by their place in the batch"
    if switch := rope_switch(config, context):
        return f"its LongRoPE changes past {switch} tokens, which --max-context {switch} would avoid"
    return None
