"""Tensors that are still in their files. Only the part that is asked for is read, and nothing stays mapped."""

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


@dataclass(frozen=True)
class FileTensor:
    """A tensor's place in a file. Indexing it gives a copy of that part."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: Any) -> Tensor:
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)[index]
        mapped = torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.offset, self.nbytes))
        return mapped.view(self.dtype).view(self.shape)[index].clone(memory_format=torch.contiguous_format)

    def as_bytes(self) -> "FileTensor":
        return replace(self, dtype=torch.uint8, shape=(*self.shape[:-1], self.shape[-1] * self.dtype.itemsize))

    def unbind(self) -> list["FileTensor"]:
        count, *rest = self.shape
        return [replace(self, offset=self.offset + at * self.nbytes // count, shape=tuple(rest)) for at in range(count)]


class Tensors(dict[str, FileTensor]):
    """A checkpoint's, by name. A reader takes out those that it uses."""

    def owners(self, suffix: str) -> list[str]:
        """The names that end so, without that ending."""
        return [name.removesuffix(suffix) for name in self if name.endswith(suffix)]

    def drop(self, pattern: str) -> None:
        for name in list(filter(re.compile(pattern).search, self)):
            del self[name]


def read_safetensors(paths: list[Path]) -> Tensors:
    """Raises ValueError for a damaged file, and OSError for a missing one."""
    tensors = Tensors()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > size:
                raise ValueError(f"{path.name} is cut short, or no safetensors file")
            header = json.loads(file.read(start - 8))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            first, end = entry["data_offsets"]
            if start + end > size:
                raise ValueError(f"{path.name} is cut short")
            if entry["dtype"] not in DTYPES:
                raise ValueError(f"{name} is of the type {entry['dtype']}")
            tensors[name] = FileTensor(path, start + first, DTYPES[entry["dtype"]], tuple(entry["shape"]))
    return tensors


def fields(packed: Tensor, bits: int) -> Tensor:
    """[..., words] -> uint8 [..., numbers]: those that a row's bytes hold one after another, lowest bits first."""
    data = packed.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    first = torch.arange(data.shape[-1] * 8 // bits) * bits
    low, high = (data[..., (first // 8 + step).clamp(max=data.shape[-1] - 1)].int() for step in (0, 1))
    return ((low | high << 8) >> (first % 8).int() & (1 << bits) - 1).to(torch.uint8)


def signed(numbers: Tensor, bits: int) -> Tensor:
    """Levels, from numbers that count from 0."""
    return (numbers - (1 << bits - 1)).view(torch.int8)
