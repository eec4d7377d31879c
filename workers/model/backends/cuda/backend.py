"""The back end of NVIDIA's and AMD's GPUs. Triton is optional, so what needs it is imported only once it is found."""

import importlib.util
import logging
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workers.checkpoint import quantized
from workers.common.logs import NO_USER_TEXT
from workers.common.ranks import Ranks
from workers.engine.kv_cache import PAGE_SIZE
from workers.engine.step import Span
from workers.model.backends.cuda.graphs import Graphs, buckets
from workers.model.backends.layout import Attend, BatchLayout, Forward
from workers.model.backends.plain.backend import Backend, NoKernel, StepSize
from workers.model.backends.plain.forward import ModelForward, StandIn
from workers.model.backends.plain.lora import LowRankProducts
from workers.model.backends.plain.recurrence import Recurrence
from workers.model.cache import LayerCache, zeroed_pools
from workers.model.decoder import describe_layers, has_experts, is_hooked
from workers.model.experts import find as find_experts
from workers.model.quantized import HalfInt8Linear, Product, QuantizedLinear
from workers.model.sampling.sampler import Sampler

log = logging.getLogger("baton")

TRIAL_TOKENS = 8


class CudaBackend(Backend):
    """Triton kernels and CUDA graphs. Other kinds of GPU get it too, and are told what they lack."""

    attention_name = "Triton attention"

    def __init__(self, device: torch.device, ranks: Ranks | None = None) -> None:
        super().__init__(device)
        self._ranks = ranks or Ranks()
        self.captures = device.type == "cuda"
        self._obstacle = None
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
            self._obstacle = "Baton's kernel is for CUDA devices from sm_80 on"
        elif importlib.util.find_spec("triton") is None:
            self._obstacle = "Triton is not installed"
        self.fuses = not self._obstacle

    def sampler(self) -> Sampler:
        if self._obstacle:
            return super().sampler()
        from workers.model.backends.cuda.sampling import TritonSampler

        return TritonSampler()

    def pack(self, model: nn.Module, keep: Container[nn.Module]) -> bool:
        """torchao would widen an int8 matrix in every product. Its int4 has a kernel of its own."""
        for name in [] if self._obstacle else [name for name, _ in model.named_modules()]:
            layer: Any = model.get_submodule(name)  # and no list of them, so that each is freed when it is replaced
            is_plain = type(layer) in (nn.Linear, HalfInt8Linear) and layer not in keep and not is_hooked(layer)
            if is_plain and layer.weight.device == self.device and quantized.scheme_of(layer.weight) == quantized.INT8:
                model.set_submodule(name, QuantizedLinear(quantized.read(layer.weight), layer.bias, self.device))
        return False

    def product(self) -> Product:
        if self._obstacle:
            raise NoKernel(self._obstacle)
        from workers.model.backends.cuda import products

        return products.product

    def experts(self, model: Any) -> str | None:
        found = find_experts(model).values()
        if self._obstacle or not found or getattr(model, "hf_quantizer", None):
            return None
        from workers.model.backends.cuda import experts

        return experts.NAME if all(map(experts.supports, found)) else None

    def attention(self, layer: LayerCache) -> Attend:
        if self._obstacle:
            raise NoKernel(self._obstacle)
        from workers.model.backends.cuda import attention

        if not attention.supports(layer.head_size, layer.dtype, layer.rank):
            raise NoKernel(f"Baton's kernel doesn't take heads of {layer.head_size}")
        return attention.attend

    def recurrence(self, layer: LayerCache) -> Recurrence:
        if self._obstacle:
            raise NoKernel(self._obstacle)
        from workers.model.backends.cuda import recurrence

        if not recurrence.supports(layer):
            raise NoKernel(f"Baton's kernel doesn't take a {layer.kind} state of {layer.key_size} rows")
        return recurrence.TritonRecurrence()

    def low_rank(self, targets: int) -> LowRankProducts:
        if self._obstacle:
            return super().low_rank(targets)
        from workers.model.backends.cuda.lora import TritonLowRankProducts

        return TritonLowRankProducts(self.device, targets)

    def fuse(self, model: Any, layers: Sequence[LayerCache], context: int) -> tuple[Forward, str]:
        from workers.model.backends.cuda.layer import FusedLayer

        if any(layer.source is not None for layer in layers):  # a fused layer would hand none on
            raise NoKernel("its layers share keys and values")
        described, kernels = describe_layers(model), [self.kernel(layer) for layer in layers]
        fused: dict[nn.Module, StandIn] = {}

        def try_layer(module: nn.Module, hidden: Tensor, *others: Any, **arguments: Any) -> Any:
            usual = partial(type(module).forward, module)
            try:
                layer = described[module]
                if layer and not others and (candidate := FusedLayer(module, layer)).matches(usual, hidden, arguments):
                    fused[module] = candidate
            except (AttributeError, TypeError, ValueError):
                log.debug("A layer is not fused", exc_info=True, extra=NO_USER_TEXT)
            return usual(hidden, *others, **arguments)

        # One pass shows what the model gives each layer. Its positions reach the context's end, where some differ.
        count = min(TRIAL_TOKENS, context)
        layout = BatchLayout.build([Span(0, count, [1])], PAGE_SIZE, self.device, rows=[0], has_states=True)
        layout.positions.copy_(torch.linspace(0, context - 1, count).long())
        trial = ModelForward(
            model, layers, kernels, {each: partial(try_layer, each) for each in described if described[each]}
        )
        with torch.inference_mode(), self._ranks.together("the trial of fusing"), self._ranks.apart():
            trial(torch.zeros(count, dtype=torch.int64, device=self.device), layout, zeroed_pools(layers, 1))
        # Ranks that rounded differently could send one token to different experts.
        verdicts = self._ranks.gather("fusing", [each in fused for each in described])
        fused = {each: fused[each] for each, *votes in zip(described, *verdicts, strict=True) if all(votes)}
        if not fused:
            raise NoKernel("its layers compute something else")
        count = sum(layer.kind != "recurrent" for layer in layers)  # a scan has a convolution too
        words = "fused layers" if len(fused) == count else f"{len(fused)} of {count} layers fused"
        return ModelForward(model, layers, kernels, fused), words

    @torch.inference_mode()
    def capture(
        self, model: Any, forward: Forward, caches: Sequence[Tensor], devices: Sequence[torch.device], limits: StepSize
    ) -> tuple[Forward | None, str | None]:
        capture = partial(Graphs, forward, caches, devices, buckets(limits.rows, limits.tokens), limits, self._ranks)
        graphs = None
        if has_experts(model) and model.config.get_text_config()._experts_implementation == "auto":
            # Ready-quantised experts stay transformers'. For a few rows its "auto" copies each token's experts, to save
            # launches that a graph doesn't pay for anyway.
            model.set_experts_implementation("grouped_mm")
            graphs = capture()
            model.set_experts_implementation("auto")
        if graphs is None or not graphs.replays:  # on most GPUs that grouped product waits, and copies beat no graph
            graphs = capture()
        warning = None
        if failed := sorted(graphs.failures):
            which = f" at {', '.join(map(str, failed))}" if graphs.replays else ""
            warning = f"Decoding without CUDA graphs{which}, which is slower: {graphs.failures[failed[0]]}"
        return graphs if graphs.replays else None, warning
