"""What each layer keeps of a sequence. Plans and the real KV pool are both sized from this."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from workers.engine.kv_cache import PAGE_SIZE

NO_KV_TYPES = re.compile(r"mamba|linear|conv|recurrent|^mlp$|^moe$")  # in a config's `layer_types`
VECTORS = {"kv": 2, "latent": 1, "recurrent": 0, "convolution": 0}  # for each token and head
PROBE_STATES = 3
SCALE_BYTES = 4  # in 8 bits, each key and each value has a float32 scale, and a latent two


@dataclass(frozen=True)
class LayerCache:
    """`kv` is a key and a value for each head, and `latent` one vector for both. The others keep a state of fixed size.

    A state is [heads, key_size, head_size]. A convolution's is [1, its last inputs, channels].
    """

    kind: Literal["kv", "latent", "recurrent", "convolution"]
    heads: int
    head_size: int
    dtype: torch.dtype
    window: int | None = None  # None: it keeps every token
    device: torch.device = torch.device("meta")  # noqa: RUF009  # until the model has been placed
    source: int | None = None  # the earlier layer whose keys and values it reads, if it makes none of its own
    rank: int | None = None  # of a `latent`: how much of the vector is the value too. The rest is the rotated part
    key_size: int = 0
    states: int = PROBE_STATES  # how many its pool holds

    @property
    def has_state(self) -> bool:
        return not VECTORS[self.kind]

    @property
    def state_bytes(self) -> int:
        return self.heads * self.key_size * self.head_size * self.dtype.itemsize

    @property
    def width(self) -> int:
        """The elements of its pool that one head's vector takes."""
        return self.head_size + _scale_bytes(self.dtype, self.rank)

    @property
    def token_bytes(self) -> int:
        return VECTORS[self.kind] * self.heads * self.width * self.dtype.itemsize if self.source is None else 0

    def pool_shape(self, pages: int) -> tuple[int, ...]:
        """A pool has one page more, since page 0 is the spare; or one state more, which stays blank."""
        if self.has_state:
            return self.states + 1, self.heads, self.key_size, self.head_size
        return VECTORS[self.kind], self.heads, pages + 1, PAGE_SIZE, self.width


def head_size(pool: Tensor, rank: int | None = None) -> int:
    """Of the keys in a pool, or of the latents that have this `rank`."""
    return pool.shape[-1] - _scale_bytes(pool.dtype, rank)


def _scale_bytes(dtype: torch.dtype, rank: int | None) -> int:
    return SCALE_BYTES * (2 if rank else 1) if dtype == torch.int8 else 0


def stored_as(layers: Sequence[LayerCache], kv_dtype: str) -> list[LayerCache]:
    """The layers under --kv-dtype. Recurrent states keep their type: rounding one would add up from token to token."""
    return [each if each.has_state or kv_dtype == "auto" else replace(each, dtype=torch.int8) for each in layers]


def pools(layers: Sequence[LayerCache], allocate: Callable[[LayerCache], Tensor]) -> list[Tensor]:
    """Each layer's pool. One that has a `source` gets that layer's."""
    made: list[Tensor] = []
    for layer in layers:
        made.append(allocate(layer) if layer.source is None else made[layer.source])
    return made


def zeroed_pools(layers: Sequence[LayerCache], pages: int) -> list[Tensor]:
    return pools(layers, lambda layer: torch.zeros(layer.pool_shape(pages), dtype=layer.dtype, device=layer.device))


def layer_configs(config: Any) -> list[Any]:
    """One for each layer if they differ, as Gemma 4's do: such a config raises when asked for what differs."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def from_config(config: Any, count: int, dtype: torch.dtype) -> list[LayerCache]:
    """A decoder's `count` layers as its config tells, for planning. `runners.survey` sees what they really do."""
    configs = layer_configs(config)
    types = list(getattr(config, "layer_types", None) or [])
    sharing = getattr(config, "kv_sharing_modes", None) or []
    layers: list[LayerCache] = []
    stored: dict[str | None, int] = {}  # the last layer of each type that has keys and values of its own
    for index in range(count):
        layer_type = types[index] if index < len(types) else "full_attention" if types else None
        layer = _stated_layer(configs[min(index, len(configs) - 1)], layer_type, dtype)
        if index < len(sharing) and sharing[index] == "reuse":
            layer = replace(layer, source=stored.get(layer_type))
        else:
            stored[layer_type] = index
        layers.append(layer)
    return layers


def _stated_layer(config: Any, layer_type: str | None, dtype: torch.dtype) -> LayerCache:
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int) or NO_KV_TYPES.search(layer_type or ""):
        return LayerCache("recurrent", 0, 0, dtype)
    window = (layer_type in (None, "sliding_attention") and getattr(config, "sliding_window", None)) or None
    if rank := getattr(config, "kv_lora_rank", None):
        return LayerCache("latent", 1, rank + getattr(config, "qk_rope_head_dim", 0), dtype, window, rank=rank)
    kv_heads = getattr(config, "num_key_value_heads", None) or (1 if getattr(config, "multi_query", False) else heads)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return LayerCache("kv", kv_heads, head_size, dtype, window)


def shared_window(layers: Sequence[LayerCache]) -> int | None:
    """How far back any layer looks, if all are limited."""
    windows = [layer.window for layer in layers if layer.window]
    return max(windows, default=None) if len(windows) == len(layers) else None


def partial_window(layers: Sequence[LayerCache]) -> int | None:
    """How far back the windowed layers look, if there are others that keep every token and none with a state."""
    windows = [layer.window for layer in layers if layer.window]
    return None if len(windows) == len(layers) or any(each.has_state for each in layers) else max(windows, default=None)


def token_bytes(layers: Sequence[LayerCache]) -> dict[torch.device, int]:
    """What one token takes on each device."""
    devices = {layer.device for layer in layers}
    return {device: sum(layer.token_bytes for layer in layers if layer.device == device) for device in devices}


def state_bytes(layers: Sequence[LayerCache]) -> dict[torch.device, int]:
    """What one recurrent state of the whole model takes on each device."""
    devices = {layer.device for layer in layers}
    return {device: sum(layer.state_bytes for layer in layers if layer.device == device) for device in devices}
