"""Recurrent layers in Triton, one launch each."""

import torch
import triton
from torch import Tensor

from workers.model.backends.cuda.kernels import recurrence as kernels
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain.recurrence import NORM_EPSILON, Recurrence, Scan
from workers.model.cache import LayerCache

WIDEST, LONGEST_KEY = 4, 256
CELLS = 4096  # of a state, for each program
CHANNELS = 128  # one for each thread, so that none reads what another may have overwritten


def supports(layer: LayerCache) -> bool:
    return layer.key_size < WIDEST if layer.kind == "convolution" else layer.key_size <= LONGEST_KEY


class TritonRecurrence(Recurrence):
    """Results start as zeros, since a graph's padding belongs to no sequence."""

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, layout: BatchLayout
    ) -> Tensor:
        x, (channels, width) = _dense_rows(x), weight.shape
        result = x.new_zeros(x.shape)
        with torch.cuda.device_of(x):
            kernels.convolve[len(layout.lengths), -(-channels // CHANNELS)](
                *(x, weight.contiguous(), bias, result, states, layout.query_starts, layout.sources, layout.saves),
                x.stride(0),
                CHANNELS=channels,
                WIDTH=width,
                SILU=silu,
                TILE=CHANNELS,
                enable_fp_fusion=True,
            )
        return result

    def scan(self, scan: Scan, states: Tensor, layout: BatchLayout) -> Tensor:
        rows, (heads, keys, values) = [_dense_rows(each) for each in scan[:3]], states.shape[1:]
        result = scan.value.new_zeros(scan.value.shape)
        padded = triton.next_power_of_2(keys)
        columns = min(CELLS // padded, triton.next_power_of_2(values))
        with torch.cuda.device_of(result):
            kernels.scan[len(layout.lengths), heads, -(-values // columns)](
                *(*rows, scan.log_decay.contiguous(), scan.rate.contiguous(), result, states),
                *(layout.query_starts, layout.sources, layout.saves, *(each.stride(0) for each in rows)),
                GROUPS=scan.key.shape[1],
                HEADS=heads,
                KEYS=keys,
                VALUES=values,
                PADDED_KEYS=padded,
                COLUMNS=columns,
                DELTA=scan.delta,
                EPSILON=NORM_EPSILON,
                enable_fp_fusion=True,
            )
        return result


def _dense_rows(tensor: Tensor) -> Tensor:
    """Models cut these from one projection, so only the tokens are apart."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()
