"""The plain back end, which is also the interface of the others."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workers.model.backends.layout import Attend, Forward
from workers.model.backends.plain import attention
from workers.model.backends.plain.forward import Kernel
from workers.model.backends.plain.lora import LowRankProducts
from workers.model.backends.plain.recurrence import PLAIN, Recurrence
from workers.model.cache import LayerCache
from workers.model.quantized import Product
from workers.model.sampling.sampler import Sampler

# A step of up to this many rows is bound by reading the weights, so rows that check drafts cost next to nothing.
GPU_DRAFT_BUDGET = 64


class NoKernel(Exception):
    """A back end has no kernel for this. The message says why."""


class StepSize(NamedTuple):
    """The most that a step may hold."""

    rows: int
    tokens: int
    context: int
    two_pools: bool = False  # whether windowed layers have their own pages
    adapters: bool = False  # whether rows have LoRA adapters


class Backend:
    """The kernels of one device. It only offers them: `runners.fast_paths` checks each before it is used."""

    attention_name = "plain attention"
    fuses = False  # whether it has `fuse`
    captures = False  # whether it has `capture`

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.draft_budget = 0 if device.type == "cpu" else GPU_DRAFT_BUDGET  # the rows that a step may be filled to

    def pack(self, model: nn.Module, keep: Container[nn.Module]) -> bool:
        """Rearrange this device's weights for its products, but for the layers in `keep`. Returns whether it does."""
        return False

    def product(self) -> Product:
        """For a `QuantizedLinear`."""
        raise NoKernel("plain torch has no product for them")

    def sampler(self) -> Sampler:
        return Sampler()

    def experts(self, model: Any) -> str | None:
        """The name of its own implementation for transformers' experts, if it has one that suits."""
        return None

    def kernel(self, layer: LayerCache) -> Kernel:
        return self.recurrence(layer) if layer.has_state else self.attention(layer)

    def recurrence(self, layer: LayerCache) -> Recurrence:
        return PLAIN

    def attention(self, layer: LayerCache) -> Attend:
        return attention.attend

    def low_rank(self, targets: int) -> LowRankProducts:
        """For LoRA adapters of a model that has so many linear layers."""
        return LowRankProducts(self.device, targets)

    def allocate(self, layer: LayerCache, pages: int) -> Tensor:
        make = torch.zeros if layer.has_state else torch.empty
        return make(layer.pool_shape(pages), dtype=layer.dtype, device=self.device)

    def fuse(self, model: Any, layers: Sequence[LayerCache], context: int) -> tuple[Forward, str]:
        """The forward pass in this back end's kernels, and words for it. Every layer must have its attention."""
        raise NotImplementedError

    def capture(
        self, model: Any, forward: Forward, caches: Sequence[Tensor], devices: Sequence[torch.device], limits: StepSize
    ) -> tuple[Forward | None, str | None]:
        """`forward` with its steps as graphs, if any could be captured; and a warning, if not all could."""
        raise NotImplementedError
