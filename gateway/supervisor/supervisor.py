"""Keeps the workers on this machine as the config says: at the start, and after each reload."""

import asyncio
import contextlib
import hashlib
import itertools
import math
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from gateway.config import ServerSettings
from gateway.errors import first_error
from gateway.fleet.health import HealthMonitor
from gateway.fleet.worker import Worker
from gateway.supervisor.adapters import AdapterChanges, Wanted, abandon_lost
from gateway.supervisor.local import LocalWorker, WorkerSpec, make_plan
from gateway.supervisor.memory import MemoryBudget, bytes_held
from gateway.supervisor.on_demand import ForkServers, OnDemandWorker
from gateway.supervisor.source import poll_until, report_progress
from gateway.supervisor.swap import Swap
from gateway.supervisor.turns import Turns
from workers.common.errors import StartupError
from workers.common.model_paths import on_disk
from workers.common.settings import ModelSettings
from workers.protocol.launch import Plan, PlanRequest

MODEL_FILES = (".safetensors", ".gguf", ".bin", ".json", ".model", ".jinja", ".txt", ".py")


class Supervisor:
    """The source of workers for `baton serve`."""

    def __init__(
        self, models: list[ModelSettings], monitor: HealthMonitor, settings: Callable[[], ServerSettings]
    ) -> None:
        """`settings` gives the server's as they are now."""
        self._models = models
        self._monitor = monitor
        self._settings = settings
        self._workers: list[LocalWorker] = []
        self._turns = Turns(monitor.fleet)
        self._forks = ForkServers()
        self._free: dict[str, int] = {}  # as the last plan had it
        self._adapters = AdapterChanges(monitor.fleet, self._workers)
        self._started = asyncio.Event()

    async def run(self) -> NoReturn:
        """Start the workers, and stop them when cancelled. Raises StartupError if one fails before it is ready."""
        try:
            specs, plan = await self._plan(self._models, await _stamps(self._models), [])
            self._turns.pools, self._free = plan.pools, plan.free
            with first_error():
                async with asyncio.TaskGroup() as jobs:
                    jobs.create_task(self._turns.run())
                    jobs.create_task(self._adapters.release_unused())
                    await asyncio.wait([jobs.create_task(self._start(spec, standby=False).loaded()) for spec in specs])
                    self._started.set()
            raise AssertionError("the turns never end")
        finally:
            await asyncio.gather(*(local.stop() for local in self._workers))
            self._forks.keep([])

    @contextlib.asynccontextmanager
    async def changing(self, models: list[ModelSettings], swap_timeout: float) -> AsyncIterator[None]:
        """Move to `models`, keeping every worker that they leave as it is."""
        if not self._started.is_set():
            report_progress("Waiting for the server to finish starting")
            await self._started.wait()
        stamps = await _stamps(models)
        wanted = {model.served_name: (_base(model), stamps[model.served_name]) for model in models}
        same = [
            each for each in self._workers if wanted.get(each.spec.name) == (_base(each.spec.model), each.spec.stamp)
        ]
        specs: list[WorkerSpec] = []
        plan = Plan(launches=[], pools=self._turns.pools, free=self._free)
        frees_room = len(same) < len(self._workers) and any(model.idle_timeout for model in models)
        if frees_room or wanted.keys() - {each.spec.name for each in same}:
            specs, plan = await self._plan(models, stamps, same)

        kept: dict[LocalWorker, WorkerSpec] = {}
        new = []
        for spec in specs:
            candidates = (
                each for each in self._workers if each not in kept and _can_stay(each.spec, spec, each in same)
            )
            if staying := next(candidates, None):
                kept[staying] = spec
            else:
                new.append(spec)
        old = [each for each in self._workers if each not in kept and each not in same]
        loras = {each.served_name: Wanted(each.lora, await asyncio.to_thread(_lora_stamps, each)) for each in models}
        stale = {}
        for each in (*same, *kept):
            stamps_now = loras[each.spec.name].stamps
            if each.spec.lora_stamps != stamps_now or each.worker.adapters.keys() != stamps_now.keys():
                stale[each] = loras[each.spec.name]
                abandon_lost(each, stale[each], await asyncio.to_thread(_lora_stamps, each.spec.model))
        swap = Swap(self._monitor, self._workers, self._start, MemoryBudget(plan.capacity, self._workers))
        try:
            async with (
                self._resharing(plan, kept),
                swap.replacing(new, old, kept, swap_timeout),
                self._adapters.changing(stale, swap_timeout),
            ):
                yield
        finally:
            sleepers = [each for each in self._workers if isinstance(each, OnDemandWorker)]
            self._forks.keep([launch for each in sleepers for launch in (each.spec.launch, each.running) if launch])
        for local, spec in kept.items():
            local.adopt(replace(local.spec, model=spec.model))

    @contextlib.asynccontextmanager
    async def _resharing(self, plan: Plan, kept: dict[LocalWorker, WorkerSpec]) -> AsyncIterator[None]:
        """Move the workers that sleep to their shares in a new plan. What shrinks does so first, and may be undone."""
        pools, before = self._turns.pools, {local: local.spec for local in kept if local.worker.idle_timeout}
        self._turns.pools = pools | {name: min(size, pools.get(name, size)) for name, size in plan.pools.items()}
        for local, spec in before.items():
            if any(size < spec.launch.shares.get(name, math.inf) for name, size in kept[local].launch.shares.items()):
                local.adopt(kept[local])
        try:
            if self._turns.overfull:
                report_progress("Waiting for models to make way")
                await poll_until(lambda: not self._turns.overfull)
            yield
        except StartupError:
            self._turns.pools = pools
            for local, spec in before.items():
                local.adopt(spec)
            raise
        self._turns.pools, self._free = plan.pools, plan.free
        for local in before:
            local.adopt(kept[local])

    async def _plan(
        self, models: list[ModelSettings], stamps: dict[str, str], same: list[LocalWorker]
    ) -> tuple[list[WorkerSpec], Plan]:
        """A spec for every worker, and the plan that they come from."""
        unchanged = {each.spec.name for each in same}
        if fetched := [model.model for model in models if model.served_name not in unchanged]:
            report_progress(f"Fetching {', '.join(fetched)}")
        launches = [each.spec.launch for each in same]
        request = PlanRequest(models=models, unchanged=launches, held=bytes_held(self._workers), free=self._free)
        plan = await make_plan(request, self._settings().load_timeout)
        by_name = {model.served_name: model for model in models}
        specs = []
        for launch, footprint in zip(plan.launches, plan.footprints, strict=True):
            model = by_name[name := launch.settings.served_name]
            specs.append(
                WorkerSpec(model, stamps[name], launch, footprint, await asyncio.to_thread(_lora_stamps, model))
            )
        return specs, plan

    def _start(self, spec: WorkerSpec, standby: bool = True, retry_first_start: bool = False) -> LocalWorker:
        fleet = self._monitor.fleet
        taken = {worker.id for worker in fleet.workers}
        worker_id = next(name for number in itertools.count() if (name := f"worker-{number}") not in taken)
        worker = Worker(worker_id, [spec.name, *spec.model.aliases], spec.launch.label, standby=standby)
        worker.adapters = dict.fromkeys(spec.model.lora, "")
        fleet.workers.append(worker)
        arguments = worker, spec, self._monitor, self._settings, retry_first_start
        sleeps = spec.model.idle_timeout
        local = OnDemandWorker(*arguments, self._turns, self._forks) if sleeps else LocalWorker(*arguments)
        self._workers.append(local)
        return local


def _can_stay(running: WorkerSpec, spec: WorkerSpec, unchanged: bool) -> bool:
    """Whether a running worker fulfils `spec`. On a CPU, adding a replica moves the others to other cores."""
    old, new = (each.model_copy(update={"settings": _base(each.settings)}) for each in (running.launch, spec.launch))
    if (running.name, old.label) != (spec.name, new.label):
        return False
    fields = {"settings", "folder", "tokenizer_folder", "adapter_folder", "draft", "cores"}
    if old.settings.idle_timeout and new.settings.idle_timeout:  # only the gateway reads it
        settings = old.settings.model_copy(update={"idle_timeout": new.settings.idle_timeout})
        old = old.model_copy(update={"settings": settings})
    return unchanged or (
        running.stamp == spec.stamp and old.model_dump(include=fields) == new.model_dump(include=fields)
    )


async def _stamps(models: list[ModelSettings]) -> dict[str, str]:
    return {model.served_name: await asyncio.to_thread(_stamp, model) for model in models}


def _base(model: ModelSettings) -> ModelSettings:
    """Without its adapters, which change while a worker runs."""
    return model.model_copy(update={"lora": {}})


def _lora_stamps(model: ModelSettings) -> dict[str, str]:
    return {name: f"{source} {_stamp_of([source])}" for name, source in model.lora.items()}


def _stamp(model: ModelSettings) -> str:
    return _stamp_of(filter(None, (model.model, model.adapter, model.draft, model.tokenizer, model.chat_template)))


def _stamp_of(names: Iterable[str]) -> str:
    """A hash that changes when one of their files is rewritten, or a link to its folder is pointed elsewhere."""
    facts = []
    for name in names:
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # a name on the hub, or a template's own text
            path = Path((on_disk(name) or [name])[0]).resolve(strict=True)
            inside = (*path.glob("*"), *path.glob("*/*.gguf"))
            files = sorted(each for each in inside if each.suffix in MODEL_FILES) if path.is_dir() else [path]
            facts += [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
