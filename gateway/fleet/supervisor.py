"""Keeps the workers on this machine as the config says: at the start, and after each reload."""

import asyncio
import contextlib
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from gateway.fleet.health import Monitor
from gateway.fleet.local import LocalWorker, Order, make_plan
from gateway.fleet.progress import say
from gateway.fleet.room import Room, held
from gateway.fleet.swap import Swap
from gateway.fleet.worker import Worker
from workers.protocol.launch import PlanRequest
from workers.protocol.settings import ModelSettings

MODEL_FILES = (".safetensors", ".bin", ".json", ".model", ".jinja", ".txt", ".py")


class Supervisor:
    def __init__(self, models: list[ModelSettings], monitor: Monitor, grace: Callable[[], float]) -> None:
        """`grace` gives the seconds that a worker has after SIGTERM."""
        self._models = models
        self._monitor = monitor
        self._grace = grace
        self._crew: list[LocalWorker] = []
        self._started = asyncio.Event()

    async def run(self) -> NoReturn:
        """Raises StartupError if a worker fails before it was ever ready."""
        try:
            orders, _ = await self._plan(self._models, await _stamps(self._models), [])
            await asyncio.gather(*(self._start(order, listed=True).loaded() for order in orders))
            self._started.set()
            while True:
                await asyncio.Event().wait()
        finally:
            await asyncio.gather(*(local.stop() for local in self._crew))

    async def change(self, models: list[ModelSettings], patience: float, commit: Callable[[], None]) -> None:
        """Serve `models`, and call `commit` at the moment when nothing can fail any more. Or raise, and serve on."""
        if not self._started.is_set():
            say("Waiting for the server to finish starting")
            await self._started.wait()
        stamps = await _stamps(models)
        wanted = {model.served_name: (model, stamps[model.served_name]) for model in models}
        same = [each for each in self._crew if wanted.get(each.order.name) == (each.order.model, each.order.stamp)]
        orders: list[Order] = []
        capacity: dict[str, int] = {}
        if wanted.keys() - {each.order.name for each in same}:
            orders, capacity = await self._plan(models, stamps, same)

        kept: dict[LocalWorker, Order] = {}
        new = []
        for order in orders:
            twins = (each for each in self._crew if each not in kept and _can_stay(each.order, order, each in same))
            if twin := next(twins, None):
                kept[twin] = order
            else:
                new.append(order)
        old = [each for each in self._crew if each not in kept and each not in same]
        swap = Swap(self._monitor, self._crew, self._start, Room(capacity, self._crew))
        await swap.run(new, old, kept, patience, commit)
        for local, order in kept.items():
            local.order = replace(local.order, model=order.model)

    async def _plan(
        self, models: list[ModelSettings], stamps: dict[str, str], same: list[LocalWorker]
    ) -> tuple[list[Order], dict[str, int]]:
        """An order for every worker, and the bytes that each device in use has for our workers."""
        unchanged = {each.order.name for each in same}
        say(f"Fetching {', '.join(model.model for model in models if model.served_name not in unchanged)}")
        launches = [each.order.launch for each in same]
        plan = await make_plan(PlanRequest(models=models, unchanged=launches, held=held(self._crew)))
        by_name = {model.served_name: model for model in models}
        orders = [
            Order(by_name[launch.settings.served_name], stamps[launch.settings.served_name], launch, footprint)
            for launch, footprint in zip(plan.launches, plan.footprints, strict=True)
        ]
        return orders, plan.capacity

    def _start(self, order: Order, listed: bool = False, insists: bool = False) -> LocalWorker:
        fleet = self._monitor.fleet
        taken = {worker.id for worker in fleet.workers}
        worker_id = next(name for number in itertools.count() if (name := f"worker-{number}") not in taken)
        worker = Worker(worker_id, [order.name, *order.model.aliases], order.launch.label)
        worker.listed = listed
        fleet.workers.append(worker)
        self._crew.append(local := LocalWorker(worker, order, self._monitor, self._grace, insists))
        return local


def _can_stay(running: Order, order: Order, unchanged: bool) -> bool:
    """A model's other workers may come and go. On a CPU that moves every one of them to other cores."""
    old, new = running.launch, order.launch
    if (running.name, old.label) != (order.name, new.label):
        return False
    fields = {"settings", "folder", "tokenizer_folder", "adapter_folder", "cores"}
    return unchanged or (
        running.stamp == order.stamp and old.model_dump(include=fields) == new.model_dump(include=fields)
    )


async def _stamps(models: list[ModelSettings]) -> dict[str, str]:
    return {model.served_name: await asyncio.to_thread(_stamp, model) for model in models}


def _stamp(model: ModelSettings) -> str:
    """It changes when a file of the model is rewritten, or a link to its folder is pointed elsewhere."""
    facts = []
    for name in filter(None, (model.model, model.adapter, model.tokenizer, model.chat_template)):
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # a name on the hub, or a template's own text
            path = Path(name).expanduser().resolve(strict=True)
            files = sorted(each for each in path.iterdir() if each.suffix in MODEL_FILES) if path.is_dir() else [path]
            facts += [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
