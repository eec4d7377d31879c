"""Stacks of packed matrices: a mixture's experts, and the heads of latent attention."""

from collections.abc import Iterable
from ctypes import c_int64

import torch
from torch import Tensor, nn

from workers.checkpoint.quantized import Weight
from workers.model import experts
from workers.model.backends.cpu import abi
from workers.model.backends.cpu.abi import pointer
from workers.model.backends.cpu.build import library
from workers.model.backends.cpu.memory import Arena
from workers.model.backends.cpu.packing import PackedMatrix, can_pack
from workers.model.latent import HeadLinear
from workers.model.quantized import QuantizedStack, Stack


class PackedStack(Stack):
    """Its results are float32, and a row's are the same to the last bit whatever other rows there are."""

    def __init__(self, stack: Iterable[Tensor | Weight] | QuantizedStack, arena: Arena | None = None) -> None:
        super().__init__()
        matrices = map(stack.matrix, range(stack.shape[0])) if isinstance(stack, QuantizedStack) else stack
        self.matrices = [PackedMatrix(matrix, arena=arena) for matrix in matrices]
        count = len(self.matrices)
        self.shape = count, self.matrices[0].outputs, self.matrices[0].inputs
        self.structs = (abi.CMatrix * count)(*(matrix.struct for matrix in self.matrices))
        self._kernels = library()

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def forward(self, x: Tensor, starts: Tensor) -> Tensor:
        count, outputs, inputs = self.shape
        x, starts = x.float().contiguous(), starts.long().contiguous()
        edges = starts.numpy()
        if edges.shape != (count + 1,) or edges[0] or x.shape != (edges[-1], inputs) or (edges[1:] < edges[:-1]).any():
            raise ValueError(f"rows of {tuple(x.shape)} and their starts do not fit a stack of {self.shape}")
        out = x.new_empty(len(x), outputs)
        self._kernels.baton_grouped(
            self.structs, c_int64(count), pointer(starts), pointer(x), pointer(out), torch.get_num_threads()
        )
        return out


class PackedHeads(nn.Module):
    """Replaces a `HeadLinear`."""

    def __init__(self, layer: HeadLinear, arena: Arena) -> None:
        super().__init__()
        self.stack = PackedStack(layer.matrices, arena)

    def forward(self, x: Tensor) -> Tensor:
        tokens, heads, _ = x.shape
        by_head: Tensor = self.stack(x.transpose(0, 1).flatten(0, 1), torch.arange(heads + 1, device="cpu") * tokens)
        return by_head.view(heads, tokens, -1).transpose(0, 1).to(x.dtype)


def pack_stacks(model: nn.Module) -> None:
    """Pack all that are on the CPU."""
    arena = Arena()
    for name, module in list(model.named_modules()):
        if isinstance(module, HeadLinear) and can_pack(module.matrices[0]):
            model.set_submodule(name, PackedHeads(module, arena))
    for module in filter(_on_cpu, experts.find(model).values()):
        experts.replace_stacks(module, lambda stack: PackedStack(stack, arena))


def _on_cpu(module: nn.Module) -> bool:
    stack = experts.matrices(module, "down_proj")
    if isinstance(stack, QuantizedStack):
        return stack.levels.is_cpu
    return experts.is_plain(module) and can_pack(stack[0])
