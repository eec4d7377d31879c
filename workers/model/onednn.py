"""Without the native kernels: float32 weights in oneDNN's blocked order, which is up to twice as fast as plain."""

from collections.abc import Container

import torch
from torch import Tensor, nn

TYPICAL_ROWS = 16  # a hint for the choice of order; any number of rows works


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), TYPICAL_ROWS)
        self.bias = linear.bias
        # Some models read their own weights' type and device. This has those, and no storage.
        self.weight = linear.weight.new_zeros(()).expand(linear.weight.shape)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
        return result


def pack(model: nn.Module, only: Container[nn.Module]) -> None:
    """Replace each plain float32 layer on the CPU, one at a time so that memory doesn't double."""
    if not torch.backends.mkldnn.is_available():
        return
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if child in only and type(child) is nn.Linear and _is_plain(child):
                setattr(parent, name, PackedLinear(child))
                child.weight = nn.Parameter(child.weight.new_empty(0))


def _is_plain(layer: nn.Linear) -> bool:
    """An offloaded weight is on the meta device, a quantised one is a subclass, and a hook would be lost."""
    weight = layer.weight
    hooked = layer._forward_pre_hooks or layer._forward_hooks
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32 and not hooked
