"""Loads the weights where the placement says, and verifies that they went there."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn
from transformers.utils.logging import disable_progress_bar

from workers import remote_code
from workers.devices import inventory
from workers.devices.placement import Placement
from workers.devices.report import offload_warning, shortage
from workers.devices.shape import Part
from workers.hub import Source
from workers.model.capacity import context_limit
from workers.model.loading import adapters, offload, quantize
from workers.model.loading.skeleton import Skeleton, tensors_of
from workers.model.loading.stages import Pipeline
from workers.model.loading.verify import part_of, runs_on, torch_device, unquantized_warning, verify
from workers.protocol.deployment import Deployment
from workers.protocol.errors import StartupError
from workers.protocol.heap import trim_heap
from workers.protocol.launch import Launch
from workers.protocol.settings import Task


@dataclass(frozen=True)
class Loaded:
    model: Any
    task: Task
    identity: str  # equal wherever the weights are: it covers their revision, adapter and quantisation
    deployment: Deployment  # as verified; what the runner decides is filled in later
    kv_room: dict[torch.device, int]  # the bytes that each device can spare for the KV cache
    budgets: dict[torch.device, int]  # all that the worker may use of each device
    stages: int = 1  # how many batches can usefully be in flight at once

    @property
    def input_device(self) -> torch.device:
        try:
            return runs_on(self.model.get_input_embeddings())
        except NotImplementedError:  # remote code needn't name its embeddings
            return runs_on(self.model)


def prepare(launch: Launch) -> tuple[Skeleton, str, Placement]:
    """All that can be decided, and refused, from the config alone."""
    settings = launch.settings
    skeleton = Skeleton(settings, launch.folder)
    if skeleton.task == "generate":
        context_limit(skeleton.config, settings)
    devices = [inventory.describe(name) for name in settings.device_groups[0]]
    for device in devices:
        if device.problem:
            raise StartupError(f"torch can't use {launch.labels[device.name]}: {device.problem}. Run `baton doctor`.")
    dtype, placement = skeleton.arrange(devices, inventory.describe("cpu"), launch.memory)
    kinds = {place.partition(":")[0] for place in placement.places.values()}
    if settings.quantize:
        quantize.check(settings.quantize, dtype, kinds)
    if launch.adapter_folder:
        adapters.check(kinds)
    if not settings.device_map and len(set(placement.stages.values())) < len(devices):
        raise StartupError(f"{settings.model} has too few layers to split over {launch.label}. Use fewer devices.")
    return skeleton, dtype, placement


def load(launch: Launch) -> Loaded:
    settings = launch.settings
    skeleton, dtype, placement = prepare(launch)
    if placement.tokens < 0:
        raise StartupError(shortage(settings.model, placement, launch.labels))
    places = placement.places
    first = torch_device(settings.device_groups[0][0])
    if first.type in ("cuda", "xpu"):
        torch.accelerator.set_device_index(first.index)

    parts = skeleton.shape(dtype, first.type).parts
    model = _read(launch, skeleton, dtype, _twins_together(parts, places))
    quantize.guard_float16(model)
    if launch.adapter_folder:
        model = adapters.merge(model, launch.adapter_folder, settings.adapter or settings.model)
    for name, how in quantize.targets(model, settings.quantize).items() if settings.quantize else ():
        quantize.quantize_layer(model, name, how, torch_device(places[part_of(name, places)]))
    devices = _running_devices(placement)
    if "disk" in places.values():
        offload.redirect(model, devices)
        _settle(model, devices)
        stages = 1
    else:
        # A tensor left on the CPU would keep the checkpoint mapped, and with it all that was quantised or moved.
        _settle(model, devices, unmap=bool(settings.quantize or placement.offloaded))
        layers = {part.name for part in parts if part.layer}
        stages = _connect(model, devices, layers, placement)
    if first.type != "cpu":
        torch.accelerator.empty_cache()
    if settings.quantize:
        trim_heap()

    shares = verify(model, placement, launch.labels)
    measured = {share.device: share.weight_bytes for share in shares}
    kv_room = {
        torch_device(name): use.budget - use.working - measured.get(launch.labels.get(name, name), 0)
        for name, use in placement.uses.items()
    }
    warnings = [*launch.warnings, *placement.warnings, *offload_warning(placement)]
    if settings.quantize:
        warnings += unquantized_warning(model)
    device_map = {name: launch.labels.get(place, place) for name, place in places.items()}
    deployment = Deployment(
        device_map=device_map if len(shares) > 1 else {"": shares[0].device},
        dtype=dtype,
        quantization=settings.quantize or (skeleton.ready_quantized or {}).get("quant_method"),
        weight_bytes=sum(measured.values()),
        placement=shares,
        stages=stages,
        warnings=warnings,
    )
    budgets = {torch_device(name): use.budget for name, use in placement.uses.items()}
    return Loaded(model, skeleton.task, _identity(launch), deployment, kv_room, budgets, stages)


def _read(launch: Launch, skeleton: Skeleton, dtype: str, device_map: dict[str, str]) -> Any:
    settings = launch.settings
    places = set(device_map.values())
    options: dict[str, Any] = {"device_map": device_map}
    if "disk" in places:
        options["offload_folder"] = str(offload.folder())
    elif settings.quantize or ("cpu" in places and not skeleton.ready_quantized):
        options["device_map"] = {"": "cpu"}  # mapped from the files, and then moved on a layer at a time
    elif len(places) == 1:
        options["device_map"] = {"": torch_device(*places)}
    if not sys.stderr.isatty():
        disable_progress_bar()
    try:
        model, info = skeleton.auto_class.from_pretrained(
            launch.folder,
            trust_remote_code=settings.trust_remote_code,
            dtype=getattr(torch, dtype),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are listed, to be refused below
            **options,
        )
    except Exception as error:
        fallback = f"Could not load the weights of {settings.model}: {type(error).__name__}: {error}"
        raise StartupError(remote_code.explain(error, settings, launch.folder) or fallback) from error

    if skeleton.ready_quantized and not hasattr(model, "hf_quantizer"):
        method = skeleton.ready_quantized.get("quant_method")
        raise StartupError(f"transformers can't read {method!r} quantisation. Use the original model with --quantize.")
    unused = "pooler." if skeleton.task == "embed" else None  # embeddings are pooled from the hidden states
    missing = [name for name in info["missing_keys"] if not (unused and unused in name)]
    if absent := sorted([*missing, *(name for name, *_ in info["mismatched_keys"])]):
        raise StartupError(
            f"{settings.model} has no weights of the right shape for {len(absent)} of the tensors of a "
            f"{type(model).__name__}, such as {absent[0]}, so they would be random. "
            "Check that its files are complete and match its config, and that --task is what it was trained for."
        )
    if "disk" not in places and len(options["device_map"]) > 1:
        remove_hook_from_module(model, recurse=True)  # a Pipeline takes their place
    return model.eval()


def _twins_together(parts: Sequence[Part], places: Mapping[str, str]) -> dict[str, str]:
    """The map to load with. transformers compares tied tensors, which fails across GPUs; `_settle` parts them later."""
    loading, first_holder = dict(places), dict[str, str]()
    for part in parts:
        for tensor, _ in part.tied if places[part.name] not in ("cpu", "disk") else ():
            loading[part.name] = first_holder.setdefault(tensor, loading[part.name])
    return loading


def _running_devices(placement: Placement) -> dict[str, torch.device]:
    """Where each part runs. With anything on disk, all that is offloaded is brought to the first device in use."""
    places = placement.places
    fetched = ("cpu", "disk") if "disk" in places.values() else ()
    main = next((device for device in placement.uses if device in places.values()), "cpu")
    return {name: torch_device(main if place in fetched else place) for name, place in places.items()}


def _settle(model: nn.Module, devices: Mapping[str, torch.device], unmap: bool = False) -> None:
    """Move what is not yet in place. A tied tensor gets one copy on each device that uses it."""
    copies: dict[tuple[int, torch.device], torch.Tensor] = {}
    for name, tensor in tensors_of(model).items():
        device = devices[part_of(name, devices)]
        mapped = unmap and tensor.is_cpu and type(tensor) in (nn.Parameter, torch.Tensor)
        if mapped or (tensor.device != device and not tensor.is_meta):
            if (id(tensor), device) not in copies:
                moved = tensor.detach().to(device, copy=True)
                copies[id(tensor), device] = nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copies[id(tensor), device])


def _connect(model: nn.Module, devices: Mapping[str, torch.device], layers: set[str], placement: Placement) -> int:
    """Returns the number of stages. An offloaded model has one, since its slow part would hold up the rest."""
    # Only the position tells one CPU stage from another.
    keys = {name: placement.stages.get(name, 0) if devices[name].type == "cpu" else devices[name] for name in layers}
    numbers = {key: number for number, key in enumerate(set(keys.values()))}
    if len(numbers) > 1 or len(set(devices.values())) > 1:
        Pipeline(model, devices, {name: numbers[key] for name, key in keys.items()})
    return 1 if placement.offloaded else max(1, len(numbers))


def _identity(launch: Launch) -> str:
    words = [Source(launch.folder, launch.settings.revision).identity]
    if launch.adapter_folder:
        words.append(Source(launch.adapter_folder, launch.adapter_revision).identity)
    return " ".join([*words, launch.settings.quantize or ""]).strip()
