"""Stand-ins for a model's linear layers, on packed weights."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from workers.model.native.build import library
from workers.model.native.memory import Arena
from workers.model.native.packing import PackedMatrix, can_pack


class PackedLinear(nn.Module):
    """Replaces `nn.Linear`, or GPT-2's `Conv1D`, which keeps its weights transposed. For inference only."""

    def __init__(self, layer: Any, arena: Arena | None = None) -> None:
        super().__init__()
        transposed = isinstance(layer, Conv1D)
        self.matrix = PackedMatrix(layer.weight.T if transposed else layer.weight, layer.bias, arena)
        self.in_features, self.out_features = self.matrix.inputs, self.matrix.outputs
        self.weight = LazyWeight(self.matrix, transposed)
        self.bias = layer.bias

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


class LazyWeight(Tensor):
    """For models that look at a layer's `weight`. Its shape and dtype are free; any use of its values unpacks it."""

    matrix: PackedMatrix
    transposed: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, matrix: PackedMatrix, transposed: bool) -> "LazyWeight":
        shape = (matrix.inputs, matrix.outputs) if transposed else (matrix.outputs, matrix.inputs)
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(cls, shape, dtype=matrix.dtype, device=torch.device("cpu"))
        weight.matrix, weight.transposed = matrix, transposed
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _values(self) -> Tensor:
        values = self.matrix.unpack(torch.arange(self.matrix.outputs, device="cpu")).to(self.matrix.dtype)
        return values.T.contiguous() if self.transposed else values


def is_packable(layer: Any) -> bool:
    """Subclasses and hooked layers (adapters, offloading) do more than multiply, and are left alone."""
    return type(layer) in (nn.Linear, Conv1D) and not is_hooked(layer) and can_pack(layer.weight)


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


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
    return sum(module.matrix.nbytes for module in model.modules() if isinstance(module, PackedLinear))


def _is_plain_embedding(module: Any) -> bool:
    return type(module) is nn.Embedding and module.max_norm is None and not is_hooked(module)
