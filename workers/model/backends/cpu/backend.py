"""The CPU's back end."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workers.engine.kv_cache import PAGE_SIZE
from workers.model.backends.cpu import attention, recurrence, sampling
from workers.model.backends.cpu.activation import replace_activations
from workers.model.backends.cpu.build import library
from workers.model.backends.cpu.decoder import FusedDecoder
from workers.model.backends.cpu.linear import pack_linears
from workers.model.backends.cpu.lora import NativeLowRankProducts
from workers.model.backends.cpu.memory import Arena
from workers.model.backends.cpu.routers import pack_routers
from workers.model.backends.cpu.stacks import pack_stacks
from workers.model.backends.layout import Attend, Forward
from workers.model.backends.plain.backend import Backend, NoKernel
from workers.model.backends.plain.lora import LowRankProducts
from workers.model.backends.plain.recognise import recognise
from workers.model.backends.plain.recurrence import Recurrence
from workers.model.cache import LayerCache
from workers.model.decoder import Unrecognised
from workers.model.sampling.sampler import Sampler

DRAFT_BUDGET = 8


class CpuBackend(Backend):
    """Baton's C kernels. Making one raises BuildError if they can't be compiled."""

    attention_name = "native attention"
    fuses = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        library()
        self.draft_budget = DRAFT_BUDGET

    def sampler(self) -> Sampler:
        return Sampler(sampling.draw)

    def pack(self, model: nn.Module, keep: Container[nn.Module]) -> bool:
        if all(parameter.is_cpu for parameter in model.parameters()):
            replace_activations(model)
            pack_routers(model)
        pack_stacks(model)
        pack_linears(model, keep)
        return True

    def attention(self, layer: LayerCache) -> Attend:
        suits = all(
            attention.supports(size, PAGE_SIZE, layer.dtype, layer.device)
            for size in (layer.head_size, layer.rank or 0)
        )
        return attention.attend if suits else super().attention(layer)

    def recurrence(self, layer: LayerCache) -> Recurrence:
        return recurrence.NativeRecurrence() if recurrence.supports(layer) else super().recurrence(layer)

    def low_rank(self, targets: int) -> LowRankProducts:
        return NativeLowRankProducts(self.device, targets)

    def allocate(self, layer: LayerCache, pages: int) -> Tensor:
        return Arena(0).zeros(layer.pool_shape(pages), layer.dtype)

    def fuse(self, model: Any, layers: Sequence[LayerCache], context: int) -> tuple[Forward, str]:
        try:
            decoder = recognise(model, context)
        except Unrecognised as error:
            raise NoKernel(str(error)) from None
        return FusedDecoder(decoder, [layer.window for layer in layers]), "each step is one native call"
