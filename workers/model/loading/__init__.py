"""Loads the weights where the placement says, and verifies that they went there."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn
from transformers import modeling_utils
from transformers.utils.logging import disable_progress_bar

from workers.checkpoint import remote_code
from workers.checkpoint.lora import reserved_bytes
from workers.checkpoint.quantization import WAY_OUT
from workers.checkpoint.quantized import Unsupported
from workers.checkpoint.quantized.weight import Stored
from workers.common.errors import StartupError, about_draft
from workers.common.heap import trim_heap
from workers.common.ranks import RankFailed, Ranks
from workers.common.settings import Task
from workers.devices import inventory
from workers.devices.placement import ModelPart, Placement, offload_warning, shortage
from workers.model import collectives
from workers.model.backends.cpu.build import can_build
from workers.model.capacity import context_limit
from workers.model.loading import adapters, offload, packed, quantize, shards
from workers.model.loading.skeleton import Skeleton, tensors_of
from workers.model.loading.stages import Pipeline
from workers.model.loading.unmap import unmap
from workers.model.loading.verify import part_of, runs_on, torch_device, unquantized_warning, verify
from workers.model.quantized import QuantizedLinear
from workers.protocol.deployment import Deployment
from workers.protocol.launch import Launch
from workers.protocol.messages import TEXT_ONLY


@dataclass(frozen=True)
class Loaded:
    """A model whose weights are in place, and what is left of each device."""

    model: Any
    task: Task
    deployment: Deployment  # as verified; what the runner decides is filled in later
    kv_room: dict[torch.device, int]  # the bytes that each device can spare for the KV cache
    budgets: dict[torch.device, int]  # all that the worker may use of each device
    stages: int  # how many batches can usefully be in flight at once
    kernel_warnings: list[str]  # one for each kernel from the hub; it grows as the model first runs
    blind_reason: str | None = TEXT_ONLY  # None if it has a vision tower to use
    ranks: Ranks = field(default_factory=Ranks)  # with several, all the above is of this rank's share

    @property
    def input_device(self) -> torch.device:
        try:
            return runs_on(self.model.get_input_embeddings())
        except NotImplementedError:  # remote code needn't name its embeddings
            return runs_on(self.model)


def prepare(launch: Launch, ranks: Ranks | None = None) -> tuple[Skeleton, str, Placement]:
    """All that can be decided, and refused, from the config alone."""
    settings = launch.settings
    skeleton = _skeleton(launch)
    skeleton.lora_bytes = reserved_bytes(settings.lora_memory, launch.lora_folders)
    if skeleton.task == "generate":
        context_limit(skeleton.config, settings)
    elif settings.lora:
        raise StartupError(f"--lora is for models that generate text, and {settings.model} doesn't. Use --adapter.")
    names, cpu = settings.device_groups[0], inventory.describe("cpu")
    if ranks:  # a look at another's GPU would cost memory there, and all must plan from the same figures
        seen = ranks.gather("measuring the devices", (inventory.describe(names[ranks.rank]), cpu))
        devices, cpu = [device for device, _ in seen], seen[0][1]
    else:
        devices = [inventory.describe(name) for name in names]
    for device in devices:
        if device.problem:
            raise StartupError(f"torch can't use {launch.labels[device.name]}: {device.problem}. Run `baton doctor`.")
    dtype, placement = skeleton.arrange(devices, cpu, launch.memory)
    kinds = {place.partition(":")[0] for place in placement.places.values()}
    if settings.quantize:
        quantize.check(settings.quantize, dtype, kinds)
    if launch.adapter_folder:
        adapters.check(kinds)
    if not (settings.device_map or placement.ranks) and len(set(placement.stages.values())) < len(devices):
        raise StartupError(f"{settings.model} has too few layers to split over {launch.label}. Use fewer devices.")
    return skeleton, dtype, placement


def _skeleton(launch: Launch) -> Skeleton:
    with about_draft():
        draft = _skeleton(launch.draft) if launch.draft else None
    return Skeleton(launch.settings, launch.folder, launch.adapter_folder, draft)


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
    devices = _running_devices(placement)
    if skeleton.contents:
        _install(launch, model, skeleton.contents.packed, devices, dtype)
    if launch.adapter_folder:
        model = adapters.merge(model, launch.adapter_folder, settings.adapter or settings.model)
    for name, how in quantize.targets(model, settings.quantize).items() if settings.quantize else ():
        quantize.quantize_layer(model, name, how, torch_device(places[part_of(name, places)]))
    if "disk" in places.values():
        offload.redirect(model, devices)
        offload.leave_checkpoint(model)
        _settle(model, devices)
        stages = 1
    else:
        _settle(model, devices)
        layers = {part.name for part in parts if part.layer}
        stages = _connect(model, devices, layers, placement)
    # A tensor left mapped keeps the whole checkpoint mapped, and with it all that was quantised or moved.
    unmap(model, spare_linears=not (settings.quantize or placement.offloaded))
    if first.type != "cpu":
        torch.accelerator.empty_cache()
    if settings.quantize or skeleton.contents:
        trim_heap()
    return _verified(launch, skeleton, model, dtype, placement, stages)


def load_share(launch: Launch, ranks: Ranks) -> Loaded:
    """`load` for one rank of a worker with --split tensor."""
    settings = launch.settings
    device = torch_device(settings.device_groups[0][ranks.rank])
    if device.type == "cuda":
        torch.accelerator.set_device_index(device.index)
    skeleton, dtype, placement = prepare(launch, ranks)
    if placement.tokens < 0:
        raise StartupError(shortage(settings.model, placement, launch.labels))
    plan = skeleton.split(ranks.size)[ranks.rank]
    free = _free_bytes(device)
    collectives.connect(ranks, device)
    buffers = max(0, free - _free_bytes(device))  # NCCL's, which torch's allocator knows nothing of
    try:
        with ranks.together("loading"):
            staging = torch.device("cpu") if settings.quantize else device
            with shards.keeping_share(plan, type(skeleton.model), staging):
                model = _read(launch, skeleton, dtype, {"": "cpu"})
            shards.resize(model, plan, ranks.rank)
            if skeleton.contents:
                _install(launch, model, skeleton.contents.share(plan), {"": device}, dtype)
            for name, how in quantize.targets(model, settings.quantize).items() if settings.quantize else ():
                quantize.quantize_layer(model, name, how, device)
            _settle(model, {"": device})
            unmap(model)
            trim_heap()
            loaded = _verified(launch, skeleton, model, dtype, placement.ranks[ranks.rank], stages=1)
    except RankFailed as failure:
        raise StartupError(f"Loading failed on {failure}") from None
    vocabulary = len(skeleton.model.get_output_embeddings().weight)
    shards.join(model, plan, ranks, getattr(torch, dtype), device, vocabulary)

    named = {"rank": ranks.rank, "pid": os.getpid(), "modules": "a part of every layer"}
    share = loaded.deployment.placement[0].model_copy(update=named)
    deployment = loaded.deployment.model_copy(
        update={"split": "tensor", "device_map": {"": launch.label}, "placement": [share]}
    )
    kv_room, budgets = (
        {each: size - buffers for each, size in sizes.items()} for sizes in (loaded.kv_room, loaded.budgets)
    )
    return replace(loaded, deployment=deployment, ranks=ranks, kv_room=kv_room, budgets=budgets)


def _install(
    launch: Launch, model: Any, stored: dict[str, Stored], devices: Mapping[str, torch.device], dtype: str
) -> None:
    on_cpu = any(each.type == "cpu" for each in devices.values())
    native = bool(stored) and on_cpu and not launch.settings.eager and can_build()
    try:
        packed.install(model, stored, devices, getattr(torch, dtype), native)
    except Unsupported as kind:
        raise StartupError(f"{launch.settings.model} has {kind}, which Baton can't run. {WAY_OUT}") from None


def _free_bytes(device: torch.device) -> int:
    return 0 if device.type == "cpu" else torch.accelerator.get_memory_info(device)[0]


def _verified(launch: Launch, skeleton: Skeleton, model: Any, dtype: str, placement: Placement, stages: int) -> Loaded:
    settings, places = launch.settings, placement.places
    shares = verify(model, placement, launch.labels)
    measured = {share.device: share.weight_bytes for share in shares}
    kv_room = {
        torch_device(name): use.budget - use.working - measured.get(launch.labels.get(name, name), 0)
        for name, use in placement.uses.items()
    }
    warnings = [*launch.warnings, *skeleton.warnings, *placement.warnings, *offload_warning(placement)]
    if settings.quantize:
        warnings += unquantized_warning(model)
    if skeleton.task != "generate" and any(isinstance(each, QuantizedLinear) for each in model.modules()):
        warnings.append("Quantised weights are widened for each product, which is slow: it generates no text.")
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
    return Loaded(
        model, skeleton.task, deployment, kv_room, budgets, stages, skeleton.kernel_warnings, skeleton.blind_reason
    )


def _read(launch: Launch, skeleton: Skeleton, dtype: str, device_map: dict[str, str]) -> Any:
    settings = launch.settings
    places = set(device_map.values())
    options: dict[str, Any] = {"device_map": device_map}
    contents = skeleton.contents
    has_quantizer = bool(skeleton.ready_quantized and not contents)  # one of transformers'
    if "disk" in places:
        options["offload_folder"] = str(offload.folder())
    elif settings.quantize or (contents and contents.packed) or ("cpu" in places and not has_quantizer):
        options["device_map"] = {"": "cpu"}  # mapped from the files, and then moved on a layer at a time
    elif len(places) == 1:
        options["device_map"] = {"": torch_device(*places)}
    # It would put all weights in one block, and those that a back end replaces could then never be given back.
    modeling_utils.caching_allocator_warmup = lambda *arguments, **options: None
    if not sys.stderr.isatty():
        disable_progress_bar()
    read = partial(packed.from_contents, skeleton.model, contents) if contents else skeleton.auto_class.from_pretrained
    try:
        model, info = read(
            launch.folder,
            use_kernels=False,  # or on a GPU it downloads and runs code for norms, activations and rotary embeddings
            dtype=getattr(torch, dtype),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are listed, to be refused below
            **skeleton.options,
            **options,
        )
    except Exception as error:
        fallback = f"Could not load the weights of {settings.model}: {type(error).__name__}: {error}"
        raise StartupError(remote_code.explain(error, settings, launch.folder) or fallback) from error

    if has_quantizer and not hasattr(model, "hf_quantizer"):
        method = (skeleton.ready_quantized or {}).get("quant_method")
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


def _twins_together(parts: Sequence[ModelPart], places: Mapping[str, str]) -> dict[str, str]:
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


def _settle(model: nn.Module, devices: Mapping[str, torch.device]) -> None:
    """Move what is not yet in place. A tied tensor gets one copy on each device that uses it."""
    copies: dict[tuple[int, torch.device], torch.Tensor] = {}
    for name, tensor in tensors_of(model).items():
        device = devices[part_of(name, devices)]
        if tensor.device != device and not tensor.is_meta:
            if (id(tensor), device) not in copies:
                moved = tensor.detach().to(device)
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
