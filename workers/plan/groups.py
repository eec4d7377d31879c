"""The models and workers of a plan, and the choice of each worker's devices on this machine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from workers.checkpoint import hub, lora, spacy_files
from workers.common.device_groups import Group, choose_groups
from workers.common.errors import StartupError, about_draft
from workers.common.settings import ModelSettings
from workers.devices import budget
from workers.devices.inventory import Device, Machine
from workers.protocol.launch import Launch

if TYPE_CHECKING:
    from workers.model.loading.skeleton import Skeleton

PROCESS_BYTES = 2**30  # what a worker takes of a device besides its model, roughly
AMPLE = 4  # a GPU this many times the size of a model's files holds it in any type, with its KV
AGENT_CONTEXT = 32768  # GPUs are joined to hold this many tokens, or all that the model allows


@dataclass
class PlannedModel:
    """A model whose files have been fetched."""

    settings: ModelSettings
    files: hub.ModelFiles
    warnings: list[str] = field(default_factory=list)
    draft: "PlannedModel | None" = None

    @classmethod
    def fetch(cls, settings: ModelSettings, weights: bool) -> "PlannedModel":
        """A draft is fetched as any model is, and first, since it is the smaller."""
        if settings.draft_quantize and not settings.draft:
            raise StartupError("--draft-quantize needs --draft. Name a draft model, or leave it out.")
        if settings.draft and not settings.speculate:
            raise StartupError("--draft can't be used with --no-speculate. Leave out one of the two.")
        if any(map(spacy_files.find, [settings.model, settings.draft] if settings.draft else [])):
            raise StartupError("--draft is for models that generate text, and not for spaCy pipelines. Leave it out.")
        with about_draft():
            draft = cls.fetch(own, weights) if (own := settings.for_draft()) else None
        return cls(settings, hub.fetch_all(settings, weights), draft=draft)

    @classmethod
    def of(cls, launch: Launch, settings: ModelSettings) -> "PlannedModel":
        """With the files of a worker that runs."""
        draft = cls.of(launch.draft, own) if launch.draft and (own := settings.for_draft()) else None
        return cls(settings, hub.files_of(launch), launch.warnings, draft)

    @property
    def file_bytes(self) -> int:
        """The size of its weights' files and its draft's, or 0 if they are not here."""
        size = self.files.model.weight_bytes
        return size + self.draft.file_bytes if size and self.draft else size

    @property
    def lora_bytes(self) -> int:
        return lora.reserved_bytes(self.settings.lora_memory, self.files.loras)

    @property
    def is_spacy(self) -> bool:
        """A spaCy pipeline has no skeleton, and a worker holds it on one device."""
        return spacy_files.is_pipeline(self.files.model.folder)

    @cached_property
    def skeleton(self) -> "Skeleton":
        from workers.model.loading.skeleton import Skeleton

        with about_draft():
            draft = self.draft.skeleton if self.draft else None
        adapter = self.files.adapter.folder if self.files.adapter else None
        skeleton = Skeleton(self.settings, self.files.model.folder, adapter, draft)
        skeleton.lora_bytes = self.lora_bytes
        return skeleton


@dataclass
class PlannedWorker:
    """One replica of a model, with its devices under the user's names for them."""

    model: PlannedModel
    devices: Group
    memory: dict[str, int] = field(default_factory=dict)  # its bytes of each device that it shares


def require_gpu(machine: Machine, name: str, flag: str) -> None:
    if name not in machine.gpus:
        choices = ", ".join([*machine.gpus, "cpu"])
        message = f"There is no device {name}, which {flag} names. Choose from: {choices}."
        advice = machine.warnings or ["If a GPU is missing, run `baton doctor`."]
        raise StartupError(" ".join([message, *advice]))


def assign_devices(model: PlannedModel, machine: Machine) -> list[Group]:
    """A group for each of the model's workers. Each GPU that `auto` leaves idle adds a warning to the model."""
    settings = model.settings
    if settings.devices != "auto":  # so no GPU needs measuring
        return settings.device_groups
    gpus = [machine.describe(name) for name in machine.gpus]
    usable = sorted((gpu for gpu in gpus if not gpu.problem), key=lambda gpu: -gpu.total)
    settled = settings.split == "tensor" or model.is_spacy or all(_is_ample(model, gpu) for gpu in usable)
    fits = None if settled else partial(_fits, model, machine)
    groups = choose_groups(settings, [gpu.name for gpu in usable], fits)
    if fits and not settings.device_map:
        groups = _joined_for_context(settings, groups, partial(_fits, model, machine, whole=True))

    model.warnings += machine.warnings
    for gpu in gpus:
        if gpu.problem:
            model.warnings.append(f"{gpu.name} is idle, since torch can't use it: {gpu.problem}. Run `baton doctor`.")
        elif not any(gpu.name in group for group in groups):
            why = "--device-map leaves it out" if isinstance(settings.device_map, dict) else "it has too little memory"
            model.warnings.append(f"{gpu.name} is idle, since {why}.")
    return groups


def _joined_for_context(settings: ModelSettings, groups: list[Group], fits: Callable[[Group], bool]) -> list[Group]:
    """Join the groups that would cut the context short, if that mends it. One that is large enough is left alone."""
    short = [group for group in groups if not fits(group)]
    if len(short) < 2:
        return groups
    joined = choose_groups(settings, [name for group in short for name in group], fits)
    return [*(group for group in groups if group not in short), *joined] if all(map(fits, joined)) else groups


def _is_ample(model: PlannedModel, gpu: Device) -> bool:
    """Whether it surely fits, judged without the seconds that importing transformers takes."""
    settings, size = model.settings, model.file_bytes
    if not size or settings.max_context or settings.kv_memory:
        return False
    return budget.budget(gpu, settings) > AMPLE * (size + PROCESS_BYTES) + model.lora_bytes


def _fits(model: PlannedModel, machine: Machine, group: Group, whole: bool = False) -> bool:
    """Whether the group holds the weights and a useful context, or with `whole` the one that an agent needs."""
    from workers.model.capacity import context_limit  # it imports torch

    devices = [machine.describe(name) for name in group]
    dtype, placed = model.skeleton.arrange(devices, machine.describe("cpu"))
    settings, wanted = model.settings, model.skeleton.shape(dtype, devices[0].kind).tokens
    if whole and wanted and not (settings.max_context or settings.kv_memory):
        wanted = min(context_limit(model.skeleton.config, settings), AGENT_CONTEXT)
    return not placed.offloaded and placed.tokens >= wanted
