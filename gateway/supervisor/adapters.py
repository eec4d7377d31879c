"""Changes the LoRA adapters of running workers, for a reload.

Each worker first loads the new ones beside the old, where no request knows of them. Then all switch in one step. A
request keeps the adapter that it began with, which every worker holds until the last such request has ended.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from gateway.errors import ApiError
from gateway.fleet.client import WorkerLost
from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Rest, Worker
from gateway.supervisor.local import LocalWorker
from gateway.supervisor.source import poll_until, report_progress
from workers.common.errors import StartupError
from workers.protocol.messages import AdapterInfo, AdaptersRequest

log = logging.getLogger("baton")

RELEASE_INTERVAL = 0.5  # seconds


class Wanted(NamedTuple):
    """A model's adapters in the new config, by name."""

    sources: dict[str, str]
    stamps: dict[str, str]


class AdapterChanges:
    """The changes to the adapters of `workers`, which is the supervisor's live list."""

    def __init__(self, fleet: Fleet, workers: list[LocalWorker]) -> None:
        self._fleet = fleet
        self._workers = workers
        self._turn = asyncio.Lock()  # or an adapter could be released between its loading and the switch

    @asynccontextmanager
    async def changing(self, wanted: dict[LocalWorker, Wanted], patience: float) -> AsyncIterator[None]:
        """Load, run the block, which must not wait, and switch. After a StartupError requests see no change."""
        wanted = {local: own for local, own in wanted.items() if local in self._workers}
        loaded: dict[LocalWorker, dict[str, AdapterInfo]] = {}
        instances: dict[LocalWorker, str | None] = {}

        def is_set(local: LocalWorker) -> bool:
            """Whether the process that loaded them still runs, or the next will start from the new spec."""
            worker = local.worker
            if local not in loaded:
                return False
            return worker.rest in (Rest.DOZING, Rest.ASLEEP) or (_is_up(worker) and worker.instance == instances[local])

        async with self._turn:
            while local := next((each for each in wanted if not is_set(each)), None):
                loaded[local] = await self._load(local, wanted[local].sources, patience)
                instances[local] = local.worker.instance
            yield
            for local, own in wanted.items():
                _start_next_with(local, own, {name: Path(info.folder) for name, info in loaded[local].items()})
                local.worker.serve_adapters(loaded[local])
            self._fleet.notify()

    async def release_unused(self) -> NoReturn:
        """Free each adapter that has lost its name, once no request needs it."""
        while True:
            await asyncio.sleep(RELEASE_INTERVAL)
            async with self._turn:
                for worker in [local.worker for local in self._workers]:
                    unnamed = worker.held.keys() - worker.adapters.values()
                    unused = [digest for digest in unnamed if not self._fleet.uses(digest)]
                    for digest in unused:
                        log.info("%s lets go of the adapter from %s", worker.id, worker.held.pop(digest).folder)
                    if unused and _is_up(worker):
                        with suppress(WorkerLost, ApiError):  # then its process is lost, and they with it
                            async with worker.lease() as client:
                                await client.call("/adapters", AdaptersRequest(release=unused))

    async def _load(self, local: LocalWorker, lora: dict[str, str], patience: float) -> dict[str, AdapterInfo]:
        worker, spec = local.worker, local.spec
        report_progress(f"{worker.id} is changing the adapters of {spec.name}")
        sources = dict(lora)
        for name, source in lora.items():  # one from the hub keeps its revision, as a model does
            if spec.model.lora.get(name) == source and not await asyncio.to_thread(_is_folder, source):
                sources[name] = str(spec.launch.lora_folders[name])
        try:
            await _until_up(worker, patience)
            async with worker.lease() as client:
                reply = await client.call("/adapters", AdaptersRequest(load=sources))
        except TimeoutError:
            why = worker.reason or "See /status."
            raise StartupError(f"{worker.id} was not ready for its adapters within --swap-timeout. {why}") from None
        except WorkerLost as error:
            raise StartupError(f"{worker.id} was lost while it loaded adapters: {error}.") from None
        except ApiError as error:
            raise StartupError(str(error)) from None
        adapters = {name: AdapterInfo.model_validate(info) for name, info in reply.items()}
        for name, info in adapters.items():
            for line in () if worker.adapters.get(name) == info.digest else info.describe(name):
                report_progress(f"{worker.id}: {line}")
            worker.held[info.digest] = info
        return adapters


def abandon_lost(local: LocalWorker, wanted: Wanted, stamps: dict[str, str]) -> None:
    """Start its next process without the adapters that are leaving, if their files have gone or changed already.

    Or a worker that sleeps or has crashed could never come up for the reload that drops them. `stamps` are today's.
    """
    spec = local.spec
    sources = {
        name: source
        for name, source in spec.model.lora.items()
        if wanted.sources.get(name) == source or stamps.get(name) == spec.lora_stamps[name]
    }
    kept = Wanted(sources, {name: spec.lora_stamps[name] for name in sources})
    _start_next_with(local, kept, {name: spec.launch.lora_folders[name] for name in sources})


def _start_next_with(local: LocalWorker, adapters: Wanted, folders: dict[str, Path]) -> None:
    spec = local.spec
    model, settings = (
        each.model_copy(update={"lora": adapters.sources}) for each in (spec.model, spec.launch.settings)
    )
    launch = spec.launch.model_copy(update={"settings": settings, "lora_folders": folders})
    local.adopt(replace(spec, model=model, launch=launch, lora_stamps=adapters.stamps))


def _is_up(worker: Worker) -> bool:
    return worker.state == "ready" and worker.rest in (Rest.AWAKE, Rest.YIELDING)


async def _until_up(worker: Worker, patience: float) -> None:
    """One that sleeps is woken, since only the loaded model can tell whether an adapter fits it."""
    worker.waiters[job := object()] = time.monotonic()
    try:
        async with asyncio.timeout(patience):
            await poll_until(lambda: _is_up(worker))
    finally:
        del worker.waiters[job]


def _is_folder(source: str) -> bool:
    return Path(source).expanduser().is_dir()
