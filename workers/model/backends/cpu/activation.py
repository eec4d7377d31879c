"""Activations whose result for a token does not depend on its place in the batch.

torch's run the end of each thread's share through scalar code, which rounds differently from the vector code.
"""

from ctypes import c_int64

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, SiLUActivation

from workers.model.backends.cpu.abi import pointer
from workers.model.backends.cpu.build import library
from workers.model.decoder import is_hooked


class NativeActivation(nn.Module):
    """SiLU, or the tanh form of GELU."""

    def __init__(self, gelu: bool) -> None:
        super().__init__()
        self.gelu = gelu
        self._kernels = library()

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            raise ValueError(f"expected a tensor on the CPU, got one on {x.device}")
        wide = x.float().contiguous()
        out = torch.empty_like(wide, memory_format=torch.contiguous_format)
        self._kernels.baton_activate(
            pointer(wide), c_int64(x.numel()), self.gelu, pointer(out), torch.get_num_threads()
        )
        return out.to(x.dtype)


def replace_activations(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.SiLU, SiLUActivation, GELUTanh) and not is_hooked(child):
                setattr(parent, name, NativeActivation(gelu=isinstance(child, GELUTanh)))
