"""A weight matrix, rearranged so that the kernels read it front to back. `kernels/matmul.h` describes the order."""

from ctypes import byref, c_int64

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.checkpoint import quantized
from workers.checkpoint.quantized import INT8, QuantizedWeight, Scheme, Weight
from workers.checkpoint.quantized.weight import TABLES, table
from workers.model.backends.cpu import abi
from workers.model.backends.cpu.abi import FLOAT_FORMATS, Format, pointer
from workers.model.backends.cpu.build import library
from workers.model.backends.cpu.memory import Arena

CHECKED_ROWS = 1024  # rows compared at once, which bounds the temporary memory
GROUP = quantized.INT4.group or 0
WHOLE_ROW = 62  # a `group_shift` that puts every input in the first group


def can_pack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or weight.ndim != 2 or not weight.numel() or weight.dtype not in FLOAT_FORMATS:
        return False
    return _is_plain(weight) or quantized.scheme_of(weight) is not None


class PackedMatrix:
    """The weights [outputs, inputs] and bias of one linear layer.

    A bfloat16 layer uses the CPU's dot products, if it has them, which round the activations to bfloat16 or, for
    quantised weights, to 8 bits. All other arithmetic is float32, whatever is stored.
    """

    device = torch.device("cpu")

    def __init__(self, weight: Tensor | Weight, bias: Tensor | None = None, arena: Arena | None = None) -> None:
        if isinstance(weight, Tensor) and not can_pack(weight):
            raise ValueError(f"cannot pack a {type(weight).__name__} {tuple(weight.shape)} of {weight.dtype}")
        if bias is not None and bias.shape != tuple(weight.shape[:1]):
            raise ValueError(f"a bias of {tuple(bias.shape)} does not fit weights of {tuple(weight.shape)}")
        self._kernels = library()
        self._panel: int = self._kernels.baton_panel()
        self.outputs, self.inputs = weight.shape
        self.dtype = weight.dtype
        self._bias = None if bias is None else self._in_panels(bias.detach().float()).contiguous()
        self._scales: Tensor | None = None
        self._order: Tensor | None = None
        self.struct = abi.CMatrix(bias=pointer(self._bias), inputs=self.inputs, outputs=self.outputs)
        arena = arena or Arena(0)
        with torch.no_grad():
            if isinstance(weight, Tensor) and _is_plain(weight):
                self._pack_floats(weight, arena)
            else:
                self._pack_quantized(quantized.read(weight) if isinstance(weight, Tensor) else weight, arena)
        self.struct.panels, self.struct.scales, self.struct.order = map(
            pointer, (self._panels, self._scales, self._order)
        )
        self.struct.format = self.format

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

    def _pack_floats(self, weight: Tensor, arena: Arena) -> None:
        if weight.dtype == torch.float32 and _fits_bfloat16(weight):
            weight = weight.bfloat16()
        self.format = Format.BFLOAT16_DOT if self._takes(Format.BFLOAT16_DOT) else FLOAT_FORMATS[weight.dtype]
        rows = self._in_panels(_whole_groups(weight) if self.format == Format.BFLOAT16_DOT else weight).contiguous()
        self._panels = arena.zeros((rows.numel(),), rows.dtype)
        sizes = c_int64(len(rows)), c_int64(rows.shape[2])
        threads = torch.get_num_threads()
        self._kernels.baton_pack_floats(pointer(rows), *sizes, int(self.format), pointer(self._panels), threads)

    def _pack_quantized(self, weight: Weight, arena: Arena) -> None:
        for start, piece in weight.pieces():
            if not start:
                self.format, self._order = self._kernel_for(piece), None if piece.order is None else piece.order.int()
            if self.format in (Format.INT8, Format.INT8_DOT):
                levels = (
                    self._in_panels(piece.levels).mT if self.format == Format.INT8 else self._in_words(piece.levels)
                )
                scales = self._in_panels(piece.scales.float())
            else:
                levels, scales = self._in_groups(piece)
            if not start:
                panels = -(-self.outputs // self._panel)
                self._panels, self._scales = (
                    arena.zeros((panels, *each.shape[1:]), each.dtype) for each in (levels, scales)
                )
            assert self._scales is not None
            own = slice(start // self._panel, start // self._panel + len(levels))
            self._panels[own], self._scales[own] = levels, scales
        self._describe(weight.scheme, scales.dtype)

    def _kernel_for(self, weight: QuantizedWeight) -> Format:
        scheme = weight.scheme
        if scheme == INT8 and weight.order is None:
            return Format.INT8_DOT if self._takes(Format.INT8_DOT) else Format.INT8
        has_halves = (scheme.group or GROUP) < GROUP
        if scheme.code == "e4m3":
            return Format.FP8 if scheme.symmetric and not has_halves else Format.GROUPS
        if not self._takes(Format.BYTE_DOT):
            return Format.GROUPS
        if has_halves:
            return Format.HALF_DOT
        return Format.NIBBLE_DOT if (scheme.bits, scheme.code) == (4, "integer") else Format.BYTE_DOT

    def _describe(self, scheme: Scheme, scale_type: torch.dtype) -> None:
        struct = self.struct
        struct.bits, struct.symmetric, struct.fp8 = scheme.bits, scheme.symmetric, scheme.code == "e4m3"
        struct.group_shift = scheme.group.bit_length() - 1 if scheme.group else WHOLE_ROW
        struct.scale_format = FLOAT_FORMATS[scale_type]
        struct.table = pointer(table(scheme.code, self.device) if scheme.code in TABLES else None)

    def _in_groups(self, piece: QuantizedWeight) -> tuple[Tensor, Tensor]:
        """The levels as `kernels/groups.h` has them, and the scales: [panels, groups, scale and any offset, panel]."""
        scheme, steps = piece.scheme, -(-self.inputs // GROUP)
        rows = self._in_panels(_whole_groups(piece.levels)).contiguous()
        levels = rows.new_zeros(len(rows), steps * GROUP * self._panel * scheme.bits // 8)
        self._kernels.baton_pack_groups(pointer(rows), c_int64(len(rows)), c_int64(steps), scheme.bits, pointer(levels))
        scales = torch.stack([each for each in (piece.scales, piece.offsets) if each is not None], 2)
        scales = F.pad(scales, (0, 0, 0, scheme.groups(steps * GROUP) - scales.shape[1]))
        return levels, self._in_panels(scales).permute(0, 2, 3, 1)

    def _takes(self, dots: Format) -> bool:
        return self.dtype == torch.bfloat16 and bool(self._kernels.baton_has_kernel(dots))

    def _in_words(self, matrix: Tensor) -> Tensor:
        """[outputs, inputs] -> [panels, words, panel, a word's inputs], padded with zeros."""
        return torch.unflatten(self._in_panels(_whole_groups(matrix)), 2, (-1, 4 // matrix.itemsize)).transpose(1, 2)

    def _in_panels(self, rows: Tensor) -> Tensor:
        """[outputs, ...] -> [panels, panel, ...], padded with zeros."""
        if missing := -len(rows) % self._panel:
            rows = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, missing))
        return rows.reshape(-1, self._panel, *rows.shape[1:])


def _whole_groups(matrix: Tensor) -> Tensor:
    """With its inputs padded with zeros. `F.pad` would copy it even to add none."""
    return F.pad(matrix, (0, missing)) if (missing := -matrix.shape[1] % GROUP) else matrix


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, torch.nn.Parameter) and weight.layout == torch.strided


def _fits_bfloat16(weight: Tensor) -> bool:
    """True of a bfloat16 checkpoint loaded as float32. Storing it narrow halves the reads and changes no result."""
    return all(torch.equal(rows.bfloat16().float(), rows) for rows in weight.split(CHECKED_ROWS))
