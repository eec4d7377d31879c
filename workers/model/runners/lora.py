"""Many LoRA adapters on one paged model: loading them, and the forward pass of a step that uses any.

A hook on each adapted layer adds its updates. Fused layers, which call no hook, add them themselves. Steps of the base
model alone keep their own graphs, and launch none of the adapters' kernels.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workers.checkpoint.lora import LoraFiles
from workers.common.errors import StartupError
from workers.common.units import format_size
from workers.engine.adapters import Adapter
from workers.engine.kv_cache import PAGE_SIZE, SPARE_PAGE
from workers.engine.step import Span
from workers.model.backends.adapter_rows import adapted, adapting
from workers.model.backends.cpu.decoder import FusedDecoder
from workers.model.backends.cpu.lora import NativeLowRankProducts
from workers.model.backends.layout import BatchLayout, Forward
from workers.model.backends.plain.backend import Backend, StepSize
from workers.model.backends.plain.forward import ModelForward
from workers.model.backends.plain.lora import MAX_ADAPTERS, LowRank, LowRankProducts, Placed, Target
from workers.model.cache import zeroed_pools
from workers.model.loading.lora import fit
from workers.model.probe import describe
from workers.model.runners.fast_paths import FastPaths
from workers.model.runners.paged import PagedModel
from workers.protocol.messages import AdapterInfo

TRIAL_TOKENS, TRIAL_ROWS = 7, [2, 6]
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.05}  # of an update's size


class AdapterBank:
    """A `Forward` for steps that use adapters. Until the first is loaded, it has done nothing to the model."""

    def __init__(self, paged: PagedModel, paths: FastPaths, limits: StepSize) -> None:
        """`paged` has its last caches, and no graphs."""
        self._paged, self._paths, self._limits = paged, paths, limits._replace(adapters=True)
        self._forward: Forward = self._with_updates
        self._targets: dict[nn.Module, Target] = {}
        self._products: dict[torch.device, LowRankProducts] = {}
        self._hooked: set[nn.Module] = set()
        self._covered: tuple[int, int] = (0, 0)  # the hooked layers and the largest rank that the graphs know
        self._loaded = WeakValueDictionary[int, Adapter]()

    def __call__(self, token_ids: Tensor, layout: BatchLayout, caches: Sequence[Tensor]) -> Tensor:
        return self._forward(token_ids, layout, caches)

    @torch.inference_mode()
    def load(self, files: LoraFiles, room: Callable[[int], int], quantized: bool = False) -> Adapter:
        """Raises StartupError. `room` gives the bytes that are left, of those that adapters hold."""
        if (number := next(each for each in count(1) if each not in self._loaded)) > MAX_ADAPTERS:
            raise StartupError(f"A worker holds at most {MAX_ADAPTERS} adapters, and {files.name} is one too many.")
        model = self._paged.model
        try:
            self._targets = self._targets or find_targets(self._paged)
            named = {name: self._targets[module] for name, module in model.named_modules() if module in self._targets}
            updates = fit(files, model, named, quantized)
            size = sum((a.numel() + b.numel()) * target.dtype.itemsize for target, (a, b, _) in updates.items())
            if size > (left := room(sum(each.info.size for each in self._loaded.values()))):
                raise StartupError(
                    f"Not enough memory for the adapter {files.name}: it takes {format_size(size)}, and "
                    f"{format_size(max(0, left))} is left. Raise --lora-memory, or drop another first."
                )
            placed = [self._place(number, updates, device) for device in {target.device for target in updates}]
            warnings = self._take_in(updates)
        except (StartupError, torch.AcceleratorError):
            raise
        except Exception as error:  # out of memory, or a kernel that doesn't compile
            raise StartupError(f"Could not load the adapter {files.name}: {describe(error)}") from error
        info = AdapterInfo(digest=files.digest, size=sum(each.nbytes for each in placed), warnings=warnings)
        adapter = self._loaded[number] = Adapter(number, info, placed)
        return adapter

    def add(self, modules: Sequence[nn.Module], x: Tensor, out: Tensor, layout: BatchLayout) -> Tensor:
        if self._hooked.isdisjoint(modules):
            return out
        targets = [self._targets[module] for module in modules]
        first, out = targets[0], out.contiguous()
        x = x.to(first.device).reshape(-1, first.inputs).contiguous()
        self._products[first.device].add(targets, x, out.view(-1, out.shape[-1]), layout.on(first.device))
        return out

    def _with_updates(self, token_ids: Tensor, layout: BatchLayout, caches: Sequence[Tensor]) -> Tensor:
        before = adapting.set((self, layout))
        try:
            return self._paged.forward(token_ids, layout, caches)
        finally:
            adapting.reset(before)

    def _place(self, number: int, updates: Mapping[Target, LowRank], device: torch.device) -> Placed:
        if device not in self._products:
            self._products[device] = self._paths.low_rank(device, len(self._targets))
        own = {target: update for target, update in updates.items() if target.device == device}
        placed = self._products[device].place(number, own)
        for target in {(each.inputs, each.outputs, len(own[each].a)): each for each in own}.values():
            if fault := _fault(self._products[device], number, target, own[target]):
                raise StartupError(f"The adapters' kernels failed their check: {fault}. Use --eager.")
        return placed

    def _take_in(self, updates: Mapping[Target, LowRank]) -> list[str]:
        """Have the forward pass apply these updates too. Returns any warnings."""
        for module, target in self._targets.items():
            if target in updates and module not in self._hooked:
                module.register_forward_hook(_hook)
                self._hooked.add(module)
        if isinstance(native := self._paged.forward, FusedDecoder):
            products = self._products[self._paged.device]
            assert isinstance(products, NativeLowRankProducts)
            native.adapt(products, lambda module: self._targets[module].number)
        needed = len(self._hooked), max(self._covered[1], *(len(each.a) for each in updates.values()))
        if needed == self._covered or self._paths.execution != "captured":
            return []
        self._forward = self._with_updates  # which frees the old graphs first
        graphs, warning = self._paths.graphs(replace(self._paged, forward=self._with_updates), self._limits)
        self._forward, self._covered = graphs or self._with_updates, needed
        return [warning] if warning else []


def _hook(module: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
    return adapted([module], inputs[0], out)


def find_targets(paged: PagedModel) -> dict[nn.Module, Target]:
    """The linear layers that a trial shows to get every token's row, in the order in which they run.

    That leaves out a vision tower's, and those whose weights the model reads itself.
    """
    targets: dict[nn.Module, Target] = {}

    def note(module: nn.Module, inputs: tuple[Any, ...], out: Any) -> None:
        if len(inputs) == 1 and isinstance(out, Tensor) and module not in targets:
            width, rows = inputs[0].shape[-1], out.numel() // out.shape[-1]
            if rows in (TRIAL_TOKENS, len(TRIAL_ROWS)) and rows * width == inputs[0].numel():
                targets[module] = Target(
                    len(targets), width, out.shape[-1], out.device, out.dtype, rows != TRIAL_TOKENS
                )

    layers, spans = paged.layers, [Span(0, TRIAL_TOKENS, [SPARE_PAGE])]  # a head's pool is written too, and in use
    layout = BatchLayout.build(spans, PAGE_SIZE, paged.device, rows=TRIAL_ROWS, has_states=paged.has_states)
    forward = ModelForward(paged.model, layers, [Backend(layer.device).kernel(layer) for layer in layers])
    with ExitStack() as hooks:
        for module in paged.model.modules():
            if hasattr(module, "out_features") or isinstance(module, Conv1D):
                hooks.enter_context(module.register_forward_hook(note))
        forward(torch.zeros(TRIAL_TOKENS, dtype=torch.int64, device=paged.device), layout, zeroed_pools(layers, 1))
    return targets


def _fault(products: LowRankProducts, number: int, target: Target, update: LowRank) -> str | None:
    """How a back end's update differs from the definition, for a row of the base and two of the adapter."""
    x = torch.randn(3, target.inputs, generator=torch.Generator().manual_seed(0), device="cpu").to(target.dtype)
    a, b = (each.to(target.dtype).float() for each in update[:2])
    expected = update.scale * (x.float() @ a.T) @ b.T
    expected[0] = 0
    layout = BatchLayout.build([Span(0, 1, [1]), Span(0, 2, [2], adapter=number)], PAGE_SIZE, target.device)
    out = torch.zeros(3, target.outputs, dtype=target.dtype, device=target.device)
    products.add([target], x.to(target.device), out, layout)
    error = (out.cpu().float() - expected).norm() / expected.norm().clamp(min=1e-3)
    return None if error <= TOLERANCE[target.dtype] else f"an update is off by {float(error):.1%}"
