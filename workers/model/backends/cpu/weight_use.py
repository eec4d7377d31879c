"""Finds the linear layers whose weights a model reads itself. Packed, those would be unpacked at every step."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class WeightUse(TorchFunctionMode):
    """The layers whose weights were `read` outside their own call, in the forward passes that it has watched."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # A layer with two parents is left alone too: replacing it in one would strand the other.
        places = Counter(child for parent in model.modules() for child in parent._modules.values())
        self._layers = [
            layer
            for layer, count in places.items()
            if type(layer) is nn.Linear and count == 1 and _is_plain(layer.weight)
        ]
        self._owners: dict[int, nn.Module] = {}
        self._running: nn.Module | None = None
        self.read: set[nn.Module] = set()

    @contextmanager
    def watch(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers:
                # An alias tells a read of this layer's weight from the use of an embedding that is tied to it.
                stack.callback(setattr, layer, "weight", layer.weight)
                layer.weight = nn.Parameter(layer.weight.data, layer.weight.requires_grad)
                self._owners[id(layer.weight)] = layer
                stack.enter_context(layer.register_forward_pre_hook(self._enter))
                stack.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            stack.callback(self._owners.clear)
            if self._layers:
                stack.enter_context(self)
            yield

    def _enter(self, layer: nn.Module, inputs: Any) -> None:
        self._running = layer

    def _leave(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        self._running = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if self._running is None:
            used = [
                self._owners[id(each)] for each in _flat([args, *(kwargs or {}).values()]) if id(each) in self._owners
            ]
            # Asking a weight for its type, shape or device yields no tensor, and works on a packed layer too.
            if used and any(isinstance(each, Tensor) for each in _flat(result)):
                self.read.update(used)
        return result


def _flat(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in _flat(each)] if isinstance(value, list | tuple) else [value]


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu
