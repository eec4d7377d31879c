"""Stand-ins for a model's linear layers, on packed weights."""

from collections.abc import Container
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workers.checkpoint.quantized import Weight
from workers.model.backends.cpu.build import library
from workers.model.backends.cpu.memory import Arena
from workers.model.backends.cpu.packing import PackedMatrix, can_pack
from workers.model.backends.cpu.stacks import PackedStack
from workers.model.decoder import is_hooked
from workers.model.quantized import LazyWeight


class PackedLinear(nn.Module):
    """Replaces `nn.Linear`, or GPT-2's `Conv1D`, which keeps its weights transposed. For inference only."""

    def __init__(self, layer: Any, arena: Arena | None = None, weight: Weight | None = None) -> None:
        """`weight` takes the place of the layer's own."""
        super().__init__()
        transposed, self.bias = isinstance(layer, Conv1D), getattr(layer, "bias", None)
        self.matrix = PackedMatrix(weight or (layer.weight.T if transposed else layer.weight), self.bias, arena)
        self.in_features, self.out_features = self.matrix.inputs, self.matrix.outputs
        self.weight = LazyWeight(self.matrix, transposed)

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix.multiply(x).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.matrix.format.name.lower()}"


class PackedEmbedding(nn.Module):
    """Replaces an embedding that is tied to the output layer, so that the table is not held twice."""

    def __init__(self, matrix: PackedMatrix) -> None:
        super().__init__()
        self.matrix = matrix
        self.num_embeddings, self.embedding_dim = matrix.outputs, matrix.inputs
        self.weight = LazyWeight(matrix, transposed=False)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.matrix.unpack(token_ids).to(self.matrix.dtype)


def is_packable(layer: Any) -> bool:
    """Subclasses and hooked layers (adapters, offloading) do more than multiply, and are left alone."""
    return type(layer) in (nn.Linear, Conv1D) and not is_hooked(layer) and can_pack(layer.weight)


def pack_linears(model: nn.Module, keep: Container[nn.Module] = ()) -> int:
    """Replace every layer that can be packed, each freed before the next is read. Returns how many were.

    `keep` is for layers whose weights the model reads itself: packed, they would be unpacked at every step.
    Raises BuildError, with the model untouched, where there are no kernels.
    """
    library()
    arena = Arena()
    places: dict[int, list[tuple[nn.Module, str]]] = {}  # one layer may be used in several
    for parent in model.modules():
        for name, child in parent._modules.items():
            if (is_packable(child) and child not in keep) or _is_plain_embedding(child):
                places.setdefault(id(child), []).append((parent, name))
    embeddings = [uses for uses in places.values() if isinstance(getattr(*uses[0]), nn.Embedding)]
    linears = [uses for uses in places.values() if uses not in embeddings]
    tables = {id(getattr(*uses[0]).weight): uses for uses in embeddings}
    for uses in linears:
        layer = getattr(*uses[0])
        packed = PackedLinear(layer, arena)
        for parent, name in uses:
            setattr(parent, name, packed)
        if isinstance(layer, nn.Linear):
            for parent, name in tables.pop(id(layer.weight), []):
                setattr(parent, name, PackedEmbedding(packed.matrix))
    return len(linears)


def packed_bytes(model: nn.Module) -> int:
    """The memory in packed weights, which `model.parameters()` does not list."""
    stacks = sum(module.nbytes for module in model.modules() if isinstance(module, PackedStack))
    return stacks + sum(module.matrix.nbytes for module in model.modules() if isinstance(module, PackedLinear))


def _is_plain_embedding(module: Any) -> bool:
    return type(module) is nn.Embedding and module.max_norm is None and not is_hooked(module)
