"""A mixture's routers on packed weights. torch picks a kernel by the number of rows, which changes a row's bits."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workers.model.backends.cpu.packing import PackedMatrix, can_pack
from workers.model.decoder import is_hooked


class PackedRouter(TorchFunctionMode):
    """A router's own `forward`, but for its product. It has no linear layer to replace, and calls `F.linear`."""

    def __init__(self, router: Any) -> None:
        super().__init__()
        self._forward, self._weight = router.forward, router.weight
        self._matrix = PackedMatrix(router.weight)
        # It computes the same, so `is_hooked` must not keep it from being fused.
        self.__func__ = router.forward.__func__

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        with self:
            return self._forward(*inputs, **options)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not F.linear or kwargs or args[1] is not self._weight:
            return func(*args, **kwargs or {})
        x, bias = args[0], args[2] if len(args) > 2 else None
        product = self._matrix.multiply(x)
        return (product if bias is None else product + bias).to(x.dtype)


def pack_routers(model: nn.Module) -> None:
    for module in model.modules():
        weight = module._parameters.get("weight") if type(module).__name__.endswith("Router") else None
        if isinstance(weight, Tensor) and can_pack(weight) and not is_hooked(module):
            module.forward = PackedRouter(module)
