"""Chooses how a generative model is run, and builds its engine."""

from dataclasses import dataclass, field, replace

import torch

from workers.common.errors import StartupError
from workers.common.ranks import Ranks
from workers.common.settings import ModelSettings
from workers.engine.hybrid_cache import HybridCache
from workers.engine.kv_cache import KVCache
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.engine.speculation import Speculator
from workers.engine.windowed_cache import WindowedCache
from workers.model import latent
from workers.model.backends.cpu.weight_use import WeightUse
from workers.model.backends.plain.backend import StepSize
from workers.model.cache import (
    PROBE_STATES,
    LayerCache,
    partial_window,
    shared_window,
    state_bytes,
    token_bytes,
)
from workers.model.capacity import (
    TOWER_BYTES,
    Capacity,
    context_limit,
    refuse_without_pages,
    size_cache,
    size_hybrid,
    size_states,
    size_windowed,
    step_limits,
)
from workers.model.loading import Loaded
from workers.model.loading.guesses import needs_pages
from workers.model.probe import PROBE_PAGES, describe
from workers.model.runners.draft.build import find_drafting, timed_budget
from workers.model.runners.fast_paths import FastPaths
from workers.model.runners.fit import fit
from workers.model.runners.lora import AdapterBank
from workers.model.runners.memory import largest_step, measured_room
from workers.model.runners.paged import PagedModel, PagedRunner
from workers.model.runners.per_sequence.runner import PerSequenceRunner
from workers.model.runners.per_sequence.steps import Stepper
from workers.model.runners.per_sequence.trial import Trial
from workers.model.runners.split import LeadingModel
from workers.model.runners.survey import NotPageable, WindowOnlyInCache
from workers.model.sampling.sampler import Sampler
from workers.protocol.launch import Launch

Sizes = dict[torch.device, int]


@dataclass(frozen=True)
class Built:
    """A generative model's engine, and how it came to run as it does."""

    engine: Engine
    capacity: Capacity
    runner: str
    reason: str
    paths: FastPaths
    paged: PagedModel | None = None
    checks_can_be_skipped: bool = False  # by a later start of the same launch
    kept: dict[LayerCache, torch.Tensor] = field(default_factory=dict)  # pools that steps fill besides the KV


def build_engine(loaded: Loaded, settings: ModelSettings, launch: Launch | None = None, checked: bool = False) -> Built:
    """With the `launch`, its draft model or the checkpoint's head guesses. Only a worker's first rank needs one."""
    context = context_limit(loaded.model.config, settings)
    if settings.runner == "per-sequence":
        return _per_sequence(loaded, settings, context, "--runner asks for it")
    try:
        return _paged(loaded, settings, context, launch, checked)
    except torch.AcceleratorError as error:  # it outlasts the kernel that caused it, so there is no falling back
        fix = "--runner per-sequence" if settings.eager else "--eager, which leaves out Baton's kernels"
        raise StartupError(f"The GPU failed in the start-up checks ({describe(error)}). Try {fix}.") from error
    except NotPageable as obstacle:
        if loaded.ranks.size > 1:
            raise StartupError(
                f"--split tensor needs the paged runner, which can't run {settings.model}: {obstacle}. "
                "Use --split layers."
            ) from obstacle
        if settings.runner == "paged":
            raise StartupError(
                f"The paged runner can't run {settings.model}: {obstacle}. Use --runner auto or per-sequence."
            ) from obstacle
        reason = f"the model can't be paged: {obstacle}"
        chunks = not isinstance(obstacle, WindowOnlyInCache)
    latent.restore(loaded.model)
    return _per_sequence(loaded, settings, context, reason, chunks)


def _paged(loaded: Loaded, settings: ModelSettings, context: int, launch: Launch | None, checked: bool) -> Built:
    paged, reference, paths, sampler, needs_a_pass = fit(loaded, settings, context, checked=checked)
    drafting = find_drafting(launch, loaded, paths, context, checked) if launch else None

    measured = _gpu_room(loaded, settings, context, paged, sampler, paths.will_capture)
    room = drafting.leaves(loaded.kv_room, measured) if drafting else loaded.kv_room | measured
    capacity, cache = _size(loaded, settings, context, paged, room, drafting.layers if drafting else [])
    states = max(capacity.max_batch + capacity.snapshots, PROBE_STATES)
    layers = [replace(layer, states=states) for layer in paged.layers]
    window_pages = capacity.window_pages and max(capacity.window_pages, PROBE_PAGES)
    paged = paged.with_caches(paths.allocate(layers, max(capacity.pages, PROBE_PAGES), window_pages))
    if drafting or settings.draft:  # the other ranks' graphs must be of the same sizes
        draft_budget = timed_budget(paged.device)
    else:
        draft_budget = paths.draft_budget() if settings.speculate else 0
    if paged.has_states:  # each draft takes a snapshot's place
        draft_budget = min(draft_budget, capacity.snapshots // 4)
    kept = drafting.keep_hidden(paged, capacity) if drafting else {}
    speculator = Speculator(drafting.drafter(paged, capacity, draft_budget, kept) if drafting else None)
    limits = StepSize(max(capacity.max_batch, draft_budget), capacity.step_tokens, context, bool(window_pages))
    paged = replace(paths.capture(paged, reference, limits), adapted=AdapterBank(paged, paths, limits))
    if drafting:
        drafting.report(paths, capacity, draft_budget)

    ahead = paths.execution == "captured" and loaded.stages == 1  # stages overlap by themselves
    # One draft is not worth the wait that checking it puts between two queued steps.
    guessing = draft_budget, 1 + ahead, speculator
    scheduler = Scheduler(cache, capacity.max_batch, capacity.step_tokens, loaded.stages, *guessing)
    leading = LeadingModel(**vars(paged)) if loaded.ranks.size > 1 else paged
    engine = Engine(scheduler, PagedRunner(leading, sampler, loaded.stages), ahead)
    reason = "its logits match the model's own forward pass" + ", split alike" * (loaded.ranks.size > 1)
    # A GPU's checks also compile its kernels, and ranks must all take the same steps.
    plain = paged.device.type == "cpu" and not settings.device_map and loaded.ranks.size == 1
    needs_a_pass |= bool(drafting and drafting.fitted.needs_a_pass)
    return Built(engine, capacity, "paged", reason, paths, paged, plain and not (paths.warnings or needs_a_pass), kept)


def _size(
    loaded: Loaded, settings: ModelSettings, context: int, paged: PagedModel, room: Sizes, drafts: list[LayerCache]
) -> tuple[Capacity, KVCache]:
    """`drafts` are the layers of the model that guesses, which get as many pages."""
    sizes = token_bytes([*paged.layers, *drafts])
    if paged.has_states:  # which are never split between ranks
        capacity = size_hybrid(settings, context, room, sizes, dict.fromkeys(sizes, 0) | state_bytes(paged.layers))
        return capacity, HybridCache(capacity.pages, capacity.max_batch, capacity.snapshots)
    if (window := partial_window(paged.layers)) and loaded.ranks.size == 1:
        windowed = dict.fromkeys(sizes, 0) | token_bytes([layer for layer in paged.layers if layer.window])
        capacity = size_windowed(settings, context, room, sizes, windowed, window, sees=not loaded.blind_reason)
        if capacity.window_pages:
            return capacity, WindowedCache(capacity.pages, capacity.window_pages, window)
    window = shared_window(paged.layers)
    capacity = size_cache(settings, context, *_of_all_ranks(loaded.ranks, room, sizes), window)
    return capacity, KVCache(capacity.pages, window=window)


def _of_all_ranks(ranks: Ranks, room: Sizes, sizes: Sizes) -> tuple[Sizes, Sizes]:
    """The room and a token's bytes on every rank's device, so that all get the pages that the fullest can hold."""
    if ranks.size == 1:
        return room, sizes
    (own,) = sizes
    figures = ranks.gather("sizing the KV cache", (room[own], sizes[own]))
    devices = [torch.device(own.type, rank) for rank in range(ranks.size)]  # which tells CPU ranks apart too
    rooms, token_sizes = (dict(zip(devices, column, strict=True)) for column in zip(*figures, strict=True))
    return rooms, token_sizes


def _gpu_room(
    loaded: Loaded, settings: ModelSettings, context: int, paged: PagedModel, sampler: Sampler, graphs: bool
) -> dict[torch.device, int]:
    """The bytes left for KV. Not measured if the model is offloaded, since its largest step would take minutes."""
    if any(parameter.device.type not in ("cuda", "xpu") for parameter in loaded.model.parameters()):
        return {}
    rows, step_tokens = step_limits(settings, on_cpu=False)
    planned = min(loaded.kv_room[device] // size for device, size in token_bytes(paged.layers).items() if size)
    planned = min(loaded.ranks.gather("the largest step", planned))
    step = largest_step(max(1, min(context, planned)), -(-rows // loaded.stages), step_tokens)
    budgets = {device: budget for device, budget in loaded.budgets.items() if device.type != "cpu"}
    if loaded.blind_reason is None:
        budgets[paged.device] -= TOWER_BYTES
    return measured_room(PagedRunner(paged, sampler), budgets, step, loaded.stages, graphs * (1 + bool(settings.lora)))


def _per_sequence(loaded: Loaded, settings: ModelSettings, context: int, reason: str, chunks: bool = True) -> Built:
    refuse_without_pages(settings, reason)
    if settings.draft:
        raise needs_pages(settings.model, reason)
    model = loaded.model
    stepper = Stepper(model, loaded.input_device)
    use = WeightUse(model)
    with use.watch():
        trial = Trial(stepper, context)
        abilities = trial.abilities(chunks)
    paths = FastPaths(model, loaded.input_device, settings.eager)
    paths.pack(use.read, lambda: trial.fault(abilities))
    paths.experts(lambda: trial.fault(abilities))

    capacity = size_states(settings, context, loaded.kv_room, *trial.sizes(abilities))
    # Two passes can't overlap in a model that may keep something of a sequence in its modules.
    overlaps = abilities.caches and trial.rope_switch is None and not model.is_remote_code()
    cache = KVCache(capacity.pages, share_prefixes=False)  # its pages are only a budget
    scheduler = Scheduler(cache, capacity.max_batch, capacity.step_tokens, loaded.stages if overlaps else 1)
    runner = PerSequenceRunner(stepper, abilities, trial.rope_switch, scheduler.stages)
    return Built(Engine(scheduler, runner), capacity, "per-sequence", f"{reason}; {abilities}", paths)
