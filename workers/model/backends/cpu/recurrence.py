"""Recurrent layers by the native kernels."""

from ctypes import byref

import torch
from torch import Tensor

from workers.model.backends.cpu import abi
from workers.model.backends.cpu.abi import pointer
from workers.model.backends.cpu.build import library
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain.recurrence import Recurrence, Scan
from workers.model.cache import LayerCache

LANES = 16  # the widest vector
LONGEST_KEY = 512  # a task keeps its part of a state on the stack


def supports(layer: LayerCache) -> bool:
    keys_fit = layer.kind == "convolution" or layer.key_size % LANES == 0
    return keys_fit and layer.key_size <= LONGEST_KEY and layer.head_size % LANES == 0


class NativeRecurrence(Recurrence):
    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, layout: BatchLayout
    ) -> Tensor:
        channels, width = weight.shape
        if x.shape != (len(layout.slots), channels) or states.shape[1:] != (1, width - 1, channels):
            raise ValueError(f"inputs {x.shape} and weights {weight.shape} do not fit states {states.shape}")
        wide, taps, shift = _floats(x), _floats(weight.T), None if bias is None else _floats(bias)
        out = torch.empty_like(wide)
        described = abi.CConvolution(*map(pointer, (taps, shift, states)), channels, width, silu)
        library().baton_convolve(
            byref(described), byref(runs(layout, states)), abi.rows(wide), abi.rows(out), torch.get_num_threads()
        )
        return out.to(x.dtype)

    def scan(self, scan: Scan, states: Tensor, layout: BatchLayout) -> Tensor:
        tokens, groups, (heads, key_size, value_size) = len(layout.slots), scan.key.shape[1], states.shape[1:]
        shapes = [(tokens, groups, key_size)] * 2 + [(tokens, heads, value_size)] + [(tokens, heads)] * 2
        if [each.shape for each in scan[:5]] != shapes or heads % groups:
            raise ValueError(f"keys {scan.key.shape} and values {scan.value.shape} do not fit states {states.shape}")
        inputs = [_floats(each) for each in scan[:5]]
        out = torch.empty_like(inputs[2])
        described = abi.CRecurrence(pointer(states), groups, heads, key_size, value_size, scan.delta)
        structs = described, runs(layout, states), abi.CScan(*map(abi.rows, inputs))
        library().baton_scan(*map(byref, structs), abi.rows(out), torch.get_num_threads())
        return out.to(scan.value.dtype)


def _floats(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def runs(layout: BatchLayout, states: Tensor) -> abi.CRuns:
    """Checked, so that the kernels stay inside the pool."""
    assert layout.sources is not None and layout.saves is not None
    if runs not in layout.memo:
        layout.memo[runs] = max(layout.sources.numpy().max(), layout.saves.numpy().max())
    if layout.memo[runs] >= len(states) or states.dtype != torch.float32 or not states.is_contiguous():
        raise ValueError(f"the layout's slots do not fit states of {states.dtype} {tuple(states.shape)}")
    return abi.CRuns(*map(pointer, (layout.query_starts, layout.sources, layout.saves)), len(layout.sources))
