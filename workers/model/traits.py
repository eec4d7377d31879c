"""What a config says that a short probe can't see, because it only shows thousands of tokens in."""

from typing import Any

from transformers import DynamicCache

PAGED_LAYER_TYPES = {"full_attention", "sliding_attention"}


def rope_switch(config: Any, context: int) -> int | None:
    """The length past which LongRoPE turns to other frequencies, for a whole batch at once. None if out of reach.

    Dynamic RoPE does the like only past `max_position_embeddings`, which no context exceeds.
    """
    stated = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [stated, *(each for each in stated.values() if isinstance(each, dict))]  # some have one a layer type
    lengths = [
        each["original_max_position_embeddings"]
        for each in kinds
        if each.get("rope_type") == "longrope" or "long_mscale" in each
    ]
    return min((length for length in lengths if length < context), default=None)


def ignores_position_ids(config: Any) -> bool:
    """Whether some layer takes a token's place in the batch for its position, as Llama 4's query scaling does."""
    return bool(getattr(config.get_text_config(), "attn_temperature_tuning", False))


def cache_window(config: Any) -> int | None:
    """The fewest tokens that a layer of transformers' own cache would keep."""
    layers = DynamicCache(config=config).layers
    return min((layer.sliding_window for layer in layers if getattr(layer, "is_sliding", False)), default=None)


def shared_window(config: Any) -> int | None:
    """The most tokens that a layer would keep, if every layer has a window."""
    layers = DynamicCache(config=config).layers
    windows = [layer.sliding_window for layer in layers if getattr(layer, "is_sliding", False)]
    return max(windows, default=None) if len(windows) == len(layers) else None


def paged_obstacle(config: Any, context: int) -> str | None:
    """Why the paged runner can't run this model, as far as its config tells."""
    text = config.get_text_config()
    if config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if others := set(getattr(text, "layer_types", None) or ()) - PAGED_LAYER_TYPES:
        return f"it has layers of type {', '.join(sorted(others))}"
    if getattr(text, "attention_chunk_size", None):
        return "it has chunked attention"
    if getattr(text, "kv_lora_rank", None):
        return "it has latent attention"
    if getattr(text, "alibi", False):
        return "it has ALiBi"
    if ignores_position_ids(config):
        return "it scales queries by their place in the batch"
    if switch := rope_switch(config, context):
        return f"its LongRoPE changes past {switch} tokens, which --max-context {switch} would avoid"
    return None
