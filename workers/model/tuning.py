"""Puts faster kernels under a runner. Each must pass the start-up probe, and a fall-back is never silent."""

import importlib.util
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from workers.engine.cache import PAGE_SIZE
from workers.model import onednn
from workers.model.attention import plain
from workers.model.attention.layout import Attend, Layout, Span
from workers.model.native import attention as native_attention
from workers.model.native import sampling as native_sampling
from workers.model.native.build import BuildError, library
from workers.model.native.decoder import FusedDecoder
from workers.model.native.linear import pack_linears
from workers.model.native.memory import Arena
from workers.model.paged.graphs import Graphs, cuda_capture
from workers.model.paged.runner import PagedRunner, Shortcut
from workers.model.paged.survey import Layer
from workers.model.probe import LONG_PAGES, Reference, describe, long_logits, long_probe, probe
from workers.model.weight_use import WeightUse
from workers.protocol.deployment import Execution
from workers.protocol.errors import StartupError

log = logging.getLogger("baton")

# A step of up to this many rows is bound by reading the weights, so rows that check guesses cost next to nothing.
CPU_FREE_ROWS = 8
GPU_FREE_ROWS = 64


@dataclass
class Tuning:
    """What came of it, for /status."""

    eager: bool  # the user wants plain torch
    execution: Execution = "eager"
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    native: bool = False  # whether the CPU kernels are in use

    def pack(self, model: Any, use: WeightUse, fault: Callable[[], str | None]) -> None:
        """Rearrange the weights that are on the CPU. That can't be undone, so a fault here ends start-up."""
        if self.eager:
            self.notes.append("--eager asks for it")
        if not any(parameter.is_cpu for parameter in model.parameters()):
            return
        if not self.eager:
            try:
                library()
                self.native = True
            except BuildError as error:
                self.warnings.append(
                    f"Running on plain torch, which is several times slower: {error}. Install gcc, or name it in CC."
                )
        if self.native:
            pack_linears(model, keep=use.read)
            self.notes.append("native matrix products")
        else:
            onednn.pack(model, use.only_called)
        if found := fault():
            fix = "--eager" if self.native else "--dtype bfloat16"
            raise StartupError(f"With its weights packed, the model changed: {found}. Use {fix}.")

    def tune(self, runner: PagedRunner, reference: Reference, stages: int, context: int) -> None:
        """All that doesn't depend on where the final KV cache lies."""
        if self.eager:
            return
        kernels = [self._attention(layer) for layer in runner.layers]
        if chosen := set(kernels) - {plain.attend}:
            has_triton = chosen != {native_attention.attend}  # whose tiles and splits need a long prompt to show
            name = "Triton attention" if has_triton else "native attention"
            if self._passes(name, try_attention(runner, kernels, reference, context if has_triton else None)):
                self.notes.append(name)
        if not self.native:
            return
        on_cpu = all(layer.device.type == "cpu" for layer in runner.layers)
        if on_cpu and all(parameter.is_cpu for parameter in runner.model.parameters()):
            runner.draw = native_sampling.draw
            runner.new_cache = lambda shape, layer: Arena(0).zeros(shape, layer.dtype)
        refusal = "it runs in stages" if stages > 1 else FusedDecoder.refusal(runner.model)
        if refusal or plain.attend in runner.attend:
            self.notes.append(f"not fused, since {refusal or 'its attention is not native'}")
        elif (step := _fused(runner)) is None:
            self.notes.append("not fused, since its sliding windows are unusual")
        elif self._adopt(runner, reference, "The fused step", step):
            self.execution, self.notes = "compiled", ["each step is one native call"]

    def free_rows(self, runner: PagedRunner) -> int:
        """How many rows a step may be filled to with guesses."""
        kinds = {parameter.device.type for parameter in runner.model.parameters()}
        if any("expert" in name for name, _ in runner.model.named_modules()):
            obstacle = "each guess would read other experts"
        elif len(kinds) > 1:
            obstacle = "it is offloaded"
        elif kinds <= {"cpu"} and not self.native:
            obstacle = "guesses cost too much on plain torch"
        else:
            return CPU_FREE_ROWS if kinds <= {"cpu"} else GPU_FREE_ROWS
        self.notes.append(f"no speculation, since {obstacle}")
        return 0

    def capture(self, runner: PagedRunner, reference: Reference, rows: int, context: int) -> None:
        """Graphs hold the KV cache's addresses, so this comes after its allocation."""
        device = runner.input_device
        if self.eager or device.type != "cuda":
            return
        if not runner.on_one_device:
            self.notes.append("not captured, since it is sharded or offloaded")
        elif plain.attend in runner.attend:
            self.notes.append("not captured, since that needs Triton attention")
        else:
            try:
                with torch.inference_mode():
                    graphs = Graphs(runner.forward, device, rows, context, cuda_capture(device))
            except Exception as error:
                log.debug("Capturing failed", exc_info=True)
                self.warnings.append(f"Decoding without CUDA graphs, which is slower: {describe(error)}")
                return
            if self._adopt(runner, reference, "CUDA graphs", graphs):
                self.execution = "captured"
                self.notes.append("decode steps are CUDA graphs")

    def _attention(self, layer: Layer) -> Attend:
        if layer.device.type == "cpu":
            suits = self.native and native_attention.supports(layer.head_size, PAGE_SIZE, layer.dtype, layer.device)
            return native_attention.attend if suits else plain.attend
        if layer.device.type != "cuda" or torch.cuda.get_device_capability(layer.device) < (8, 0):
            problem = "Baton's kernel is for CUDA devices from sm_80 on"
        elif importlib.util.find_spec("triton") is None:
            problem = "Triton is not installed"
        else:
            from workers.model.attention import triton

            if triton.supports(layer.head_size, layer.dtype):
                return triton.attend
            problem = f"Baton's kernel doesn't take heads of {layer.head_size}"
        if (warning := f"Attention runs on plain torch, which is slower: {problem}.") not in self.warnings:
            self.warnings.append(warning)
        return plain.attend

    def _adopt(self, runner: PagedRunner, reference: Reference, name: str, shortcut: Shortcut) -> bool:
        runner.shortcut = shortcut
        if not self._passes(name, probe(reference, runner.logits)):
            runner.shortcut = None
        return runner.shortcut is not None

    def _passes(self, name: str, fault: str | None) -> bool:
        if fault:
            self.warnings.append(f"{name} failed the start-up check, so a slower path is used: {fault}.")
        return fault is None


def try_attention(runner: PagedRunner, kernels: list[Attend], reference: Reference, context: int | None) -> str | None:
    """Leaves the kernels in place unless they are at fault. With a `context`, a long prompt is checked too."""
    usual = runner.attend
    if context:
        runner.allocate(LONG_PAGES)
        expected = long_logits(runner.model, context, runner.logits)
    runner.attend = kernels
    fault = probe(reference, runner.logits)
    if context and not fault:
        fault = long_probe(runner.model, context, expected, runner.logits, reference.coarse)
    if fault:
        runner.attend = usual
    return fault


def _fused(runner: PagedRunner) -> Shortcut | None:
    decoder = FusedDecoder(runner.model)
    if decoder.windows != [layer.window for layer in runner.layers]:  # which a short probe would miss
        return None

    def step(token_ids: Tensor, spans: list[Span], rows: list[int]) -> Tensor:
        layout = Layout.build(spans, PAGE_SIZE, token_ids.device)
        return decoder(token_ids, layout, runner.caches, token_ids.new_tensor(rows))

    return step
