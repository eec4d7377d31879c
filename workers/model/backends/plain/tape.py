"""One forward pass of a model whose weighty parts are stand-ins. Each notes what it is given, and returns noise.

What is left is the arithmetic between them. It runs in float32 whatever the model's type, and reads no matrix.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.backends.layout import AttentionOptions
from workers.model.backends.plain.recurrence import Scan
from workers.model.decoder import DecoderStack, DeltaNet, GatedMLP, Mixture, Unrecognised
from workers.model.probe import describe, sample_tokens

TOKENS = 12
# The size of each token's noise. A norm's epsilon shows in the smallest, and any limit on activations in the largest.
SIZES = (1, 3, 1e-3, 1, 0.03, 10, 1, 100, 0.3, 1, 1000, 1)
SMALL_LOGIT, HUGE_LOGIT = 2.0**-12, 2.0**24  # the head's first two results, which show a scale and a cap


class Tape:
    """The calls of that pass. It is also the pass's `paged`, so attention and recurrences are stand-ins too."""

    @torch.inference_mode()
    def __init__(self, model: Any, stack: DecoderStack, context: int) -> None:
        """Raises Unrecognised. Positions reach the context's end, where some models differ."""
        self.positions = torch.linspace(0, context - 1, TOKENS, device="cpu").long()[None]
        self.routers: dict[nn.Module, Tensor] = {}  # the weights that they ran on
        self.rotary_arguments: list[tuple[tuple[Any, ...], dict[str, Any]]] = []  # those after the positions
        self._calls: dict[object, deque[tuple[tuple[Any, ...], Tensor]]] = defaultdict(deque)
        self._random = torch.Generator().manual_seed(0)
        ids = torch.tensor([sample_tokens(model, TOKENS, seed=0)], device="cpu")
        usual = model.config._attn_implementation
        with ExitStack() as undo:
            undo.callback(model.set_attn_implementation, usual)
            model.set_attn_implementation("baton_paged")
            for module, forward in self._stand_ins(stack, undo):
                undo.enter_context(_swapped(vars(module), "forward", forward))
            if rotary := getattr(model.get_decoder(), "rotary_emb", None):
                undo.enter_context(rotary.register_forward_pre_hook(self._note_rotary, with_kwargs=True))
            try:
                self.logits: Tensor = model(
                    input_ids=ids, position_ids=self.positions, use_cache=False, paged=self
                ).logits[0]
            except Exception as error:
                raise Unrecognised(f"its parts can't be run apart ({describe(error)})") from error

    def take(self, part: object) -> tuple[tuple[Any, ...], Tensor]:
        """The arguments and the result of a module's next call, or of "attention", "convolution" or "scan"."""
        if not self._calls[part]:
            raise Unrecognised("it leaves some of its parts out")
        return self._calls[part].popleft()

    @property
    def is_spent(self) -> bool:
        return not any(self._calls.values())

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return self._note("attention", (query, key, value, options), self.noise(*query.shape[1:]))

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        return self._note("convolution", (x, weight, bias, silu), self.noise(x.shape[1]))

    def scan(self, scan: Scan) -> Tensor:
        return self._note("scan", scan, self.noise(*scan.value.shape[1:]))

    def noise(self, *shape: int) -> Tensor:
        """[TOKENS, *shape]"""
        sizes = torch.tensor(SIZES, device="cpu").view(-1, *[1] * len(shape))
        return sizes * torch.randn(TOKENS, *shape, generator=self._random, dtype=torch.float32, device="cpu")

    def _stand_ins(self, stack: DecoderStack, undo: ExitStack) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
        width = len(stack.norm.weight)
        yield stack.embedding, lambda ids: self._note(stack.embedding, (), self.noise(width))[None]
        yield stack.head, partial(self._head, stack.head)
        for layer in stack.layers:
            mixer, mlp = layer.attention, layer.mlp
            own = [mixer.qkv, mixer.gate, mixer.rate, mixer.decay] if isinstance(mixer, DeltaNet) else [*mixer.qkv]
            if isinstance(mlp, Mixture):
                weight = torch.randn(mlp.router.weight.shape, generator=self._random, device="cpu") / width**0.5
                self.routers[mlp.router] = weight
                undo.enter_context(_swapped(mlp.router._parameters, "weight", weight))
                yield mlp.experts, partial(self._experts, mlp.experts)
                if mlp.shared:
                    own, mlp = [*own, mlp.shared.gate], mlp.shared.mlp
            own += [*mlp.gate_up, mlp.down] if isinstance(mlp, GatedMLP) else []
            for module in (*own, mixer.output):
                if not hasattr(module, "out_features"):
                    raise Unrecognised(f"one of its projections is a {type(module).__name__}")
                yield module, partial(self._project, module)

    def _project(self, module: Any, x: Tensor) -> Tensor:
        return self._note(module, (x,), self.noise(module.out_features)).view(*x.shape[:-1], -1)

    def _head(self, module: Any, x: Tensor) -> Tensor:
        logits = self.noise(module.out_features)
        logits[0, :2] = logits.new_tensor([SMALL_LOGIT, HUGE_LOGIT])
        return self._note(module, (x,), logits)[None]

    def _experts(self, module: nn.Module, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return self._note(module, (x, chosen, shares), self.noise(x.shape[1]))

    def _note(self, part: object, arguments: tuple[Any, ...], result: Tensor) -> Tensor:
        self._calls[part].append((tuple(x.clone() if isinstance(x, Tensor) else x for x in arguments), result))
        return result.clone()  # the model may work in place

    def _note_rotary(self, module: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.rotary_arguments.append((inputs[2:], {name: x for name, x in named.items() if name != "position_ids"}))


@contextmanager
def _swapped(attributes: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    usual, attributes[name] = attributes.get(name), value
    try:
        yield
    finally:
        if usual is None:
            del attributes[name]
        else:
            attributes[name] = usual
