"""A weight matrix, rearranged so that the kernels read it front to back. `kernels/matmul.h` describes the order."""

from ctypes import byref, c_int64

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.model.native import abi, quantised
from workers.model.native.abi import FLOAT_FORMATS, Format, pointer
from workers.model.native.build import library
from workers.model.native.memory import Arena

CHECKED_ROWS = 1024  # rows compared at once, which bounds the temporary memory


def can_pack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or weight.ndim != 2 or not weight.numel() or weight.dtype not in FLOAT_FORMATS:
        return False
    return _is_plain(weight) or quantised.is_int8(weight) or quantised.is_int4(weight)


class PackedMatrix:
    """The weights [outputs, inputs] and bias of one linear layer. Arithmetic is float32, whatever is stored."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, arena: Arena | None = None) -> None:
        if not can_pack(weight):
            raise ValueError(f"cannot pack a {type(weight).__name__} {tuple(weight.shape)} of {weight.dtype}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"a bias of {tuple(bias.shape)} does not fit weights of {tuple(weight.shape)}")
        self._kernels = library()
        self._panel: int = self._kernels.baton_panel()
        self.outputs, self.inputs = weight.shape
        self.dtype = weight.dtype
        self._bias = None if bias is None else self._in_panels(bias.detach().float()).contiguous()
        self._scales: Tensor | None = None
        with torch.no_grad():
            self.format, arranged, stored = self._arrange(weight)
            self._panels = (arena or Arena(0)).zeros(arranged.shape, stored).copy_(arranged)
        pointers = map(pointer, (self._panels, self._scales, self._bias))
        self.struct = abi.Matrix(*pointers, self.inputs, self.outputs, self.format)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._panels, self._scales, self._bias) if part is not None)

    def multiply(self, x: Tensor) -> Tensor:
        """[..., inputs] -> float32 [..., outputs]"""
        if not x.is_cpu or not x.is_floating_point() or x.shape[-1:] != (self.inputs,):
            raise ValueError(f"expected floats [..., {self.inputs}] on the CPU, got {x.dtype} {tuple(x.shape)}")
        x = x.float().contiguous()
        out = x.new_empty((*x.shape[:-1], self.outputs))
        rows = c_int64(x.numel() // self.inputs)
        self._kernels.baton_linear(byref(self.struct), pointer(x), rows, pointer(out), torch.get_num_threads())
        return out

    def unpack(self, outputs: Tensor) -> Tensor:
        """Some outputs' weights: [...] -> float32 [..., inputs]"""
        outputs = outputs.to("cpu", torch.int64).contiguous()
        numbers = outputs.numpy()
        if numbers.size and not 0 <= numbers.min() <= numbers.max() < self.outputs:
            raise IndexError(f"an index is outside 0 to {self.outputs - 1}")
        out = outputs.new_empty((*outputs.shape, self.inputs), dtype=torch.float32)
        count = c_int64(numbers.size)
        self._kernels.baton_unpack(byref(self.struct), pointer(outputs), count, pointer(out), torch.get_num_threads())
        return out

    def _arrange(self, weight: Tensor) -> tuple[Format, Tensor, torch.dtype]:
        """Sets the scales. Returns the format, a view of the weights in its order, and the dtype to store."""
        if quantised.is_int8(weight):
            levels, scales = quantised.read_int8(weight)
            self._scales = self._in_panels(scales).contiguous()
            return Format.INT8, self._in_panels(levels).mT, torch.int8
        if quantised.is_int4(weight):
            levels, scales, offsets = map(self._in_panels, quantised.read_int4(weight))
            low, high = levels.chunk(2, dim=1)
            half = self._panel // 2
            offsets[:, :half] -= 8 * scales[:, :half]  # the low halves are stored unsigned
            self._scales = torch.stack([scales.mT, offsets.mT], dim=2).contiguous()
            return Format.INT4, (low + 8 + high * 16).mT, torch.int8
        if weight.dtype == torch.bfloat16 or (weight.dtype == torch.float32 and _fits_bfloat16(weight)):
            return Format.BFLOAT16, self._in_panels(weight).unflatten(1, (2, -1)).permute(0, 3, 2, 1), torch.bfloat16
        return FLOAT_FORMATS[weight.dtype], self._in_panels(weight).mT, weight.dtype

    def _in_panels(self, rows: Tensor) -> Tensor:
        """[outputs, ...] -> [panels, panel, ...], padded with zeros."""
        if missing := -self.outputs % self._panel:
            rows = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, missing))
        return rows.reshape(-1, self._panel, *rows.shape[1:])


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, torch.nn.Parameter) and weight.layout == torch.strided


def _fits_bfloat16(weight: Tensor) -> bool:
    """True of a bfloat16 checkpoint loaded as float32. Storing it narrow halves the reads and changes no result."""
    return all(torch.equal(rows.bfloat16().float(), rows) for rows in weight.split(CHECKED_ROWS))
