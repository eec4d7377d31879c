"""Chooses how a generative model is run, and builds its engine."""

from dataclasses import dataclass

import torch

from workers.engine.cache import KVCache
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.model import traits
from workers.model.capacity import Capacity, context_limit, size_cache, size_states, step_limits
from workers.model.loading import Loaded
from workers.model.paged.memory import largest_step, measured_room
from workers.model.paged.runner import PagedRunner
from workers.model.paged.survey import Misfit, WindowOnlyInCache, survey
from workers.model.per_sequence.runner import PerSequenceRunner
from workers.model.per_sequence.steps import Stepper
from workers.model.per_sequence.trial import Trial
from workers.model.probe import PROBE_PAGES, Reference, describe, probe, take_reference
from workers.model.results import NOT_FINITE
from workers.model.tuning import Tuning
from workers.model.weight_use import WeightUse
from workers.protocol.errors import StartupError
from workers.protocol.settings import ModelSettings


@dataclass(frozen=True)
class Built:
    engine: Engine
    capacity: Capacity
    runner: str
    reason: str
    tuning: Tuning


def build_engine(loaded: Loaded, settings: ModelSettings) -> Built:
    context = context_limit(loaded.model.config, settings)
    if settings.runner == "per-sequence":
        return _per_sequence(loaded, settings, context, "--runner asks for it")
    try:
        return _paged(loaded, settings, context)
    except torch.AcceleratorError as error:  # it outlasts the kernel that caused it, so there is no falling back
        fix = "--runner per-sequence" if settings.eager else "--eager, which leaves out Baton's kernels"
        raise StartupError(f"The GPU failed in the start-up checks ({describe(error)}). Try {fix}.") from error
    except Misfit as misfit:
        if settings.runner == "paged":
            raise StartupError(
                f"The paged runner can't run {settings.model}: {misfit}. Use --runner auto or per-sequence."
            ) from misfit
        reason = f"the model can't be paged: {misfit}"
        chunks = not isinstance(misfit, WindowOnlyInCache)
    return _per_sequence(loaded, settings, context, reason, chunks)


def _paged(loaded: Loaded, settings: ModelSettings, context: int) -> Built:
    use = WeightUse(loaded.model)
    runner, reference = _fit_paged(loaded, settings, context, use)
    tuning = Tuning(settings.eager)
    tuning.pack(loaded.model, use, lambda: probe(reference, runner.logits))
    tuning.tune(runner, reference, loaded.stages, context)

    room = loaded.kv_room | _gpu_room(loaded, settings, context, runner)
    capacity = size_cache(settings, context, room, runner.token_bytes(), runner.window)
    runner.allocate(max(capacity.pages, PROBE_PAGES))
    free_rows = tuning.free_rows(runner) if settings.speculate else 0
    tuning.capture(runner, reference, max(capacity.max_batch, free_rows), context)

    ahead = tuning.execution == "captured"
    cache = KVCache(capacity.pages, window=runner.window)
    # One guess is not worth the wait that checking it puts between two queued steps.
    scheduler = Scheduler(cache, capacity.max_batch, capacity.step_tokens, loaded.stages, free_rows, 1 + ahead)
    engine = Engine(scheduler, runner, runner.launch if ahead else None)
    return Built(engine, capacity, "paged", "its logits match the model's own forward pass", tuning)


def _gpu_room(loaded: Loaded, settings: ModelSettings, context: int, runner: PagedRunner) -> dict[torch.device, int]:
    """Measured, unless part of the model is offloaded and the largest step would take minutes."""
    if any(parameter.device.type not in ("cuda", "xpu") for parameter in loaded.model.parameters()):
        return {}
    rows, step_tokens = step_limits(settings, on_cpu=False)
    planned = min(loaded.kv_room[device] // size for device, size in runner.token_bytes().items())
    step = largest_step(max(1, min(context, planned)), -(-rows // loaded.stages), step_tokens)
    budgets = {device: budget for device, budget in loaded.budgets.items() if device.type != "cpu"}
    return measured_room(runner, budgets, step, loaded.stages, graphs=runner.on_one_device and not settings.eager)


def _fit_paged(loaded: Loaded, settings: ModelSettings, context: int, use: WeightUse) -> tuple[PagedRunner, Reference]:
    """Raises Misfit, and leaves the model as it was, unless paging gives the model's own logits."""
    model, device = loaded.model, loaded.input_device
    if obstacle := traits.paged_obstacle(model.config, context):
        raise Misfit(obstacle)
    if model.is_remote_code() and settings.runner != "paged":
        raise Misfit("it is remote code, which a short probe can't vouch for")
    layers = survey(model, device)
    if (traits.cache_window(model.config) or context) < context and not any(layer.window for layer in layers):
        raise WindowOnlyInCache("its config states a sliding window that its attention masks lack")
    with use.watch():
        reference = take_reference(model, device, context)
    if any(logits.isnan().any() for logits in reference.logits):
        raise StartupError(NOT_FINITE)

    usual = model.config._attn_implementation
    runner = PagedRunner(model, device, layers)
    runner.allocate(PROBE_PAGES)
    if fault := probe(reference, runner.logits):
        model.set_attn_implementation(usual)
        raise Misfit(f"in a mixed batch {fault}")
    return runner, reference


def _per_sequence(loaded: Loaded, settings: ModelSettings, context: int, reason: str, chunks: bool = True) -> Built:
    model = loaded.model
    stepper = Stepper(model, loaded.input_device)
    use = WeightUse(model)
    with use.watch():
        trial = Trial(stepper, context)
        abilities = trial.abilities(chunks)
    tuning = Tuning(settings.eager)
    tuning.pack(model, use, lambda: trial.fault(abilities))

    capacity = size_states(settings, context, loaded.kv_room, *trial.sizes(abilities))
    # Two passes can't overlap in a model that may keep something of a sequence in its modules.
    overlaps = abilities.caches and trial.rope_switch is None and not model.is_remote_code()
    cache = KVCache(capacity.pages, share_prefixes=False)  # its pages are only a budget
    scheduler = Scheduler(cache, capacity.max_batch, capacity.step_tokens, loaded.stages if overlaps else 1)
    runner = PerSequenceRunner(stepper, abilities, trial.rope_switch)
    return Built(Engine(scheduler, runner), capacity, "per-sequence", f"{reason}; {abilities}", tuning)
