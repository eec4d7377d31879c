"""Parts a model from its checkpoint. Weights that are still mapped from a file change when it is written over."""

import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

ALIGNMENT = 64


def unmap(model: nn.Module, spare_linears: bool = False) -> None:
    """Copy each mapped tensor into memory, in place, so that ties hold.

    `spare_linears` leaves the weights that a back end may yet replace by its own copies. Call it again after that.
    """
    weights = (each.weight for each in model.modules() if spare_linears and isinstance(each, nn.Linear | Conv1D))
    spared = {id(each) for each in weights if type(each) is nn.Parameter}  # a back end keeps a quantised one's scales
    for module in model.modules():
        for tensor in _plain_tensors(each for each in _held_by(module) if id(each) not in spared):
            if is_mapped(tensor):
                tensor.data = tensor.data.clone()


def in_private_file(names: Iterable[str], read: Callable[[str], Tensor]) -> Mapping[str, Tensor]:
    """Copies of tensors that are to stay on disk, mapped from a file that has no name and ends with the process."""
    places: dict[str, tuple[int, torch.Size, torch.dtype]] = {}
    with tempfile.TemporaryFile() as file:
        for name in names:
            tensor = read(name)
            places[name] = file.tell(), tensor.shape, tensor.dtype
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            file.write(bytes(ALIGNMENT - file.tell() % ALIGNMENT))
        file.flush()
        if not places:
            return {}
        whole = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    return {
        name: whole[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        for name, (start, shape, dtype) in places.items()
    }


def _held_by(module: nn.Module) -> list[Any]:
    return [*module._parameters.values(), *module._buffers.values(), *vars(module).values()]


def _plain_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """A quantised tensor is a wrapper, whose levels and scales have the storage."""
    for value in values:
        if isinstance(value, Tensor):
            if hasattr(value, "__tensor_flatten__"):
                yield from _plain_tensors(getattr(value, name) for name in value.__tensor_flatten__()[0])
            elif type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
                yield value


def is_mapped(tensor: Tensor) -> bool:
    """Only storage that torch allocated itself can be resized."""
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.untyped_storage().resizable()
