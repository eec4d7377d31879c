"""Takes what each device's back end offers. Every part must pass the probe, and a fall-back is never silent."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from workers.common.errors import StartupError
from workers.common.ranks import Ranks
from workers.model.backends.cpu.backend import CpuBackend
from workers.model.backends.cpu.build import BuildError
from workers.model.backends.cuda.backend import CudaBackend
from workers.model.backends.layout import Forward
from workers.model.backends.plain.backend import Backend, NoKernel, StepSize
from workers.model.backends.plain.forward import Kernel, ModelForward
from workers.model.backends.plain.lora import LowRankProducts
from workers.model.cache import LayerCache, pools
from workers.model.decoder import has_experts
from workers.model.probe import LONG_PAGES, Reference, Tolerance, describe, long_logits, long_probe, probe
from workers.model.quantized import QuantizedLinear, plain_product
from workers.model.runners.paged import PagedModel
from workers.model.sampling.penalties import SampleRow
from workers.model.sampling.sampler import Sampler
from workers.protocol.deployment import Execution
from workers.protocol.messages import GenerateRequest, Sampling

# Each row has one setting that decides its token.
SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(temperature=1.5, seed=-1),
    Sampling(temperature=2, top_k=20, top_p=0.95, seed=1),
    Sampling(temperature=2, top_p=0.1, seed=2),
    Sampling(temperature=2, min_p=0.5, seed=3),
    Sampling(temperature=0, repetition_penalty=1.5),
    Sampling(temperature=0, frequency_penalty=2),
)


class FastPaths:
    """One model's back ends, and for /status what came of them."""

    def __init__(self, model: Any, input_device: torch.device, eager: bool, ranks: Ranks | None = None) -> None:
        self.execution: Execution = "eager"
        self.notes = ["--eager asks for it"] if eager else []
        self.guess_notes: list[str] = []  # apart, since `notes` name the arithmetic of a cache on disk
        self.warnings: list[str] = []
        self.packed = False
        self._model = model
        self._eager = eager
        self._ranks = ranks or Ranks()
        self._devices = {parameter.device for parameter in model.parameters()} | {input_device}  # meta, if on disk
        self._backends = {device: self._backend(device) for device in self._devices if device.type != "meta"}
        self._main = self._backends[input_device]
        if len(set(self._ranks.gather("choosing a back end", self._main.fuses))) > 1:
            self.warnings.append("Running on plain torch, which is slower: not every rank can run Baton's kernels.")
            self._main = self._backends[input_device] = Backend(input_device)
        self._offloaded = len({device.type for device in self._devices}) > 1
        self._own_attention = False  # whether every layer has its back end's kernel

    def pack(self, keep: Container[nn.Module], fault: Callable[[], str | None]) -> None:
        """Rearrange the weights. That can't be undone, so a fault here ends start-up."""
        self.packed = any([backend.pack(self._model, keep) for backend in self._backends.values()])  # noqa: C419
        if self.packed:
            self.notes.append("native matrix products")
            if found := self._ranks.first_fault("packing", fault()):
                raise StartupError(f"With its weights packed, the model changed: {found}. Use --eager.")
        self._unpack_in_products(fault)

    def _unpack_in_products(self, fault: Callable[[], str | None]) -> None:
        layers = [each for each in self._model.modules() if isinstance(each, QuantizedLinear)]
        for layer in layers:
            try:
                layer.product = self._backends[layer.device].product()
            except NoKernel as reason:
                warning = f"Quantised weights are widened for each product, which is slow: {reason}."
                self.warnings += [] if warning in self.warnings else [warning]
        if all(layer.product is plain_product for layer in layers):
            return
        if self._passes("The quantised products", fault()):
            self.notes.append("quantised products")
        else:
            for layer in layers:
                layer.product = plain_product

    def allocate(self, layers: Sequence[LayerCache], pages: int, window_pages: int = 0) -> list[Tensor]:
        def allocate(layer: LayerCache) -> Tensor:
            return self._backends[layer.device].allocate(layer, (layer.window and window_pages) or pages)

        return pools(layers, allocate)

    def attend(self, paged: PagedModel, reference: Reference, context: int) -> PagedModel:
        """With each layer's attention or recurrence in its back end's kernel."""
        plain = [Backend(layer.device).kernel(layer) for layer in paged.layers]
        kernels = [self._kernel(layer) or usual for layer, usual in zip(paged.layers, plain, strict=True)]
        own = [layer for layer, kernel in zip(paged.layers, kernels, strict=True) if kernel not in plain]
        chosen = [self._backends[layer.device] for layer in own]
        if not chosen:
            return paged
        on_gpu = [backend for backend in chosen if backend.device.type != "cpu"]
        name = (on_gpu or chosen)[0].attention_name + " and recurrence" * any(layer.has_state for layer in own)
        candidate = replace(paged, forward=ModelForward(self._model, paged.layers, kernels))
        fault = self._ranks.first_fault(name, probe(reference, candidate.logits))
        if on_gpu and not fault:  # a GPU kernel's tiles and splits need a long prompt to show
            fault = long_fault(paged, candidate, self.allocate(paged.layers, LONG_PAGES), context, reference.tolerance)
        if not self._passes(name, fault):
            return paged
        self.notes.append(name)
        self._own_attention = len(own) == len(kernels)
        return candidate

    def experts(self, fault: Callable[[], str | None]) -> None:
        if not self._offloaded and (name := self._main.experts(self._model)):
            usual = self._model.config.get_text_config()._experts_implementation
            self._model.set_experts_implementation(name)
            if self._passes("The grouped experts", fault()):
                self.notes.append("grouped experts")
            else:
                self._model.set_experts_implementation(usual)

    def sampler(self, reference: Reference, device: torch.device) -> Sampler:
        """`device` is where the logits are."""
        if self._offloaded or (device.type == "cuda" and not self._own_attention):  # Triton may be at fault
            return Sampler()
        fault = None if reference.checked else sampler_fault(reference, self._main.sampler(), device)
        return self._main.sampler() if self._passes("The sampler", fault) else Sampler()

    def fuse(self, paged: PagedModel, reference: Reference, stages: int, context: int) -> PagedModel:
        if not self._main.fuses:
            return paged
        whole = paged.device.type == "cpu"  # a CPU fuses the whole step, and a GPU each layer
        try:
            if self._offloaded or (whole and stages > 1):
                raise NoKernel("it is offloaded" if self._offloaded else "it runs in stages")
            if whole and self._ranks.size > 1:
                raise NoKernel("the native step can't add up the ranks' parts")
            if not whole and not self._own_attention:
                raise NoKernel("that needs Triton attention")
            fused, words = self._main.fuse(self._model, paged.layers, context)
            if not self._own_attention:
                raise NoKernel("that needs native attention" + " and recurrence" * paged.has_states)
        except NoKernel as reason:
            self.notes.append(f"not fused, since {reason}")
            return paged
        except torch.AcceleratorError:
            raise  # the device is broken from here on, whatever else is tried
        except Exception as error:  # a kernel that doesn't compile, say
            self._passes("The fused step", f"it raised {describe(error)}")
            return paged
        if candidate := self._try("The fused step", paged, fused, reference):
            self.execution, self.notes = ("compiled", [words]) if whole else (self.execution, [*self.notes, words])
        return candidate or paged

    def capture(self, paged: PagedModel, reference: Reference, limits: StepSize) -> PagedModel:
        """Graphs hold the KV cache's addresses, so this comes after its last allocation."""
        if not self._main.captures:
            return paged
        if not self.will_capture:
            self.notes.append(
                f"not captured, since {'it is offloaded' if self._offloaded else 'that needs Triton attention'}"
            )
            return paged
        graphs, warning = self.graphs(paged, limits)
        self.warnings += filter(None, [warning])
        if candidate := graphs and self._try("CUDA graphs", paged, graphs, reference, every_row=False):
            self.execution = "captured"
            self.notes.append("steps are CUDA graphs")
        return candidate or paged

    def graphs(self, paged: PagedModel, limits: StepSize) -> tuple[Forward | None, str | None]:
        """Unchecked, and with any warning. Making them writes to no page that a sequence holds."""
        devices = sorted(self._devices, key=lambda device: device != paged.device)
        return self._main.capture(self._model, paged.forward, paged.caches, devices, limits)

    def low_rank(self, device: torch.device, targets: int) -> LowRankProducts:
        return (self._backends.get(device) or Backend(device)).low_rank(targets)

    @property
    def will_capture(self) -> bool:
        return self._main.captures and not self._offloaded and self._own_attention

    def draft_budget(self) -> int:
        """How many rows a step may be filled to with drafts."""
        if has_experts(self._model):
            obstacle = "each guess would read other experts"
        elif self._offloaded:
            obstacle = "it is offloaded"
        elif not self._main.draft_budget:
            obstacle = "guesses cost too much on plain torch"
        else:
            return self._main.draft_budget
        self.guess_notes.append(f"no speculation, since {obstacle}")
        return 0

    def _backend(self, device: torch.device) -> Backend:
        if self._eager:
            return Backend(device)
        try:
            return CpuBackend(device) if device.type == "cpu" else CudaBackend(device, self._ranks)
        except BuildError as error:
            fix = "Install gcc, or name it in CC."
            self.warnings.append(f"Running on plain torch, which is several times slower: {error}. {fix}")
            return Backend(device)

    def _kernel(self, layer: LayerCache) -> Kernel | None:
        if layer.device not in self._backends:  # its layers are all on disk, and are brought here to run
            self._backends[layer.device] = self._backend(layer.device)
        try:
            return self._backends[layer.device].kernel(layer)
        except NoKernel as reason:
            part = "Recurrence" if layer.has_state else "Attention"
            if (warning := f"{part} runs on plain torch, which is slower: {reason}.") not in self.warnings:
                self.warnings.append(warning)
            return None

    def _try(
        self, name: str, paged: PagedModel, forward: Forward, reference: Reference, every_row: bool = True
    ) -> PagedModel | None:
        candidate = replace(paged, forward=forward)
        return candidate if self._passes(name, probe(reference, candidate.logits, every_row)) else None

    def _passes(self, name: str, fault: str | None) -> bool:
        if fault := self._ranks.first_fault(name, fault):
            self.warnings.append(f"{name} failed the start-up check, so a slower path is used: {fault}.")
        return fault is None


def long_fault(
    usual: PagedModel, candidate: PagedModel, caches: list[Tensor], context: int, tolerance: Tolerance
) -> str | None:
    """How the candidate differs on a long prompt, if it does. `caches` has LONG_PAGES."""
    expected = long_logits(usual.model, context, usual.with_caches(caches).logits)
    return long_probe(usual.model, context, expected, candidate.with_caches(caches).logits, tolerance)


@torch.inference_mode()
def sampler_fault(reference: Reference, candidate: Sampler, device: torch.device) -> str | None:
    """How its tokens differ from the plain sampler's, if they do. This also compiles its kernels."""
    noise = torch.randn(reference.logits[0].shape[1], generator=torch.Generator().manual_seed(0))
    tokens = noise.topk(min(4, len(noise))).indices.tolist()[::-1]  # the likeliest are the ones to penalise
    requests = [GenerateRequest(prompt=tokens[:1], max_tokens=len(tokens), sampling=each) for each in SAMPLINGS]
    rows = [SampleRow(request, len(tokens), slot, tokens) for slot, request in enumerate(requests)]
    logits = noise.to(device, reference.dtype).expand(len(rows), -1)
    expected = Sampler().sample(logits.clone(), rows).tolist()
    try:
        drawn = [
            candidate.sample(logits.to(dtype, copy=True), rows).tolist() for dtype in {logits.dtype, torch.float32}
        ]
    except torch.AcceleratorError:
        raise  # the device is broken from here on, whatever else is tried
    except Exception as error:
        return f"it raised {describe(error)}"
    wrong = max(sum(one != other for one, other in zip(each, expected, strict=True)) for each in drawn)
    return f"{wrong} of {len(rows)} tokens differ" if wrong else None
