"""From each token's hidden state to one vector for the text."""

from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.models.auto import modeling_auto as known

from workers.checkpoint.recipe import Recipe, RecipeModule, unsupported
from workers.common.errors import StartupError


class Pooler(nn.Module):
    """An embedder's pooling and the layers after it, in float32: a sum over tokens overflows float16."""

    def __init__(self, recipe: Recipe, config: Any) -> None:
        super().__init__()
        self.modes = recipe.pooling or ["lasttoken" if _is_causal(config) else "mean"]
        layers = [layer for layer in recipe.layers if layer.kind != "Dropout"]
        self.layers = nn.Sequential(*map(_build, layers))
        self.dimensions = recipe.dimensions
        self.normalizes = bool(layers) and layers[-1].kind == "Normalize"
        self.description = ", ".join([f"{'+'.join(self.modes)} pooling", *(layer.kind for layer in layers)])

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """hidden: [B, T, H], padded on the right. mask: [B, T]. Returns [B, dimensions]."""
        pooled = torch.cat([_pool(mode, hidden.float(), mask.bool()[..., None]) for mode in self.modes], dim=-1)
        vectors: Tensor = self.layers(pooled)
        return vectors[:, : self.dimensions]


def _is_causal(config: Any) -> bool:
    """Whether only its last token has seen the whole text."""
    decoders = known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - known.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
    is_decoder = config.model_type in decoders or (config.architectures or [""])[0].endswith("ForCausalLM")
    both_ways = getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True)
    return is_decoder and not both_ways


def _pool(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    lengths = mask.sum(1)  # [B, 1]
    if mode == "cls":
        return hidden[:, 0]
    if mode == "lasttoken":
        return hidden.take_along_dim(lengths[:, None] - 1, dim=1)[:, 0]
    if mode == "max":
        return hidden.masked_fill(~mask, -torch.inf).amax(1)
    hidden = hidden.masked_fill(~mask, 0)
    if mode == "weightedmean":
        weights = mask.cumsum(1) * mask
        return (hidden * weights).sum(1) / weights.sum(1)
    return hidden.sum(1) / (lengths if mode == "mean" else lengths.sqrt())


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        name = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
        if activation is None:
            raise unsupported(f"the activation {name}")
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        self.activation_function = activation()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


def _build(layer: RecipeModule) -> nn.Module:
    if layer.kind == "Normalize":
        return Normalize()
    if (path := layer.folder / "model.safetensors").is_file():
        weights = load_file(path)
    elif (path := layer.folder / "pytorch_model.bin").is_file():
        weights = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise StartupError(f"{layer.folder} has no weights for its {layer.kind}. Copy the model's subfolders too.")
    module = Dense(layer.config) if layer.kind == "Dense" else nn.LayerNorm(layer.config["dimension"])
    module.load_state_dict({name.removeprefix("norm."): weight for name, weight in weights.items()})
    return module
