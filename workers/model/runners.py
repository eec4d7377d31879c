"""Chooses how a generative model is run, and builds its engine."""

from dataclasses import dataclass

from workers.engine.cache import KVCache
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.model import traits
from workers.model.capacity import Capacity, context_limit, size_cache, size_states, step_limits
from workers.model.loading import Loaded
from workers.model.paged import PagedRunner
from workers.model.peak import measured_room
from workers.model.per_sequence.runner import PerSequenceRunner
from workers.model.per_sequence.steps import Stepper
from workers.model.per_sequence.trial import Trial
from workers.model.probe import PROBE_PAGES, Reference, probe, take_reference
from workers.model.results import NOT_FINITE
from workers.model.survey import Misfit, WindowOnlyInCache, survey
from workers.model.tuning import Tuning
from workers.model.weight_use import WeightUse
from workers.protocol.errors import StartupError
from workers.protocol.settings import ModelSettings

# A step of up to this many rows is bound by reading the weights, so rows that check guesses cost next to nothing.
CPU_FREE_ROWS = 8
GPU_FREE_ROWS = 64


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
    tuning.tune(runner, reference, loaded.stages)

    on_cpu = all(layer.device.type == "cpu" for layer in runner.layers)
    room = loaded.kv_room
    if gpus := {device: budget for device, budget in loaded.budgets.items() if device.type in ("cuda", "xpu")}:
        room = room | measured_room(runner, gpus, context, *step_limits(settings, on_cpu), loaded.stages)
    capacity = size_cache(settings, context, room, runner.token_bytes(), runner.window)
    runner.allocate(max(capacity.pages, PROBE_PAGES))
    free_rows = (CPU_FREE_ROWS if on_cpu else GPU_FREE_ROWS) if settings.speculate else 0
    tuning.capture(runner, reference, max(capacity.max_batch, free_rows), context)

    cache = KVCache(capacity.pages, window=runner.window)
    scheduler = Scheduler(cache, capacity.max_batch, capacity.step_tokens, loaded.stages, free_rows)
    engine = Engine(scheduler, runner, runner.launch if tuning.execution == "captured" else None)
    return Built(engine, capacity, "paged", "its logits match the model's own forward pass", tuning)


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
