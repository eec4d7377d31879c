"""The workers, the models that they serve, and which worker gets a request."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from gateway.errors import ApiError
from gateway.fleet.client import WorkerClient, WorkerLost
from gateway.fleet.worker import Worker
from gateway.text.tokenizer import Tokenizer
from workers.protocol.messages import Handshake
from workers.protocol.settings import Task

MAX_ATTEMPTS = 3  # in a row without progress; uncapped, one poisonous request would kill every worker
ROUTE_OF: dict[Task, str] = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/classify",
    "tag": "/classify",
}


def gave_up() -> ApiError:
    message = f"{MAX_ATTEMPTS} workers in a row were lost while running this request. See the server's log."
    return ApiError(message, status=500, code="worker_lost")


@dataclass(frozen=True)
class Model:
    """What one request runs on from start to end: any worker with this name and fingerprint."""

    name: str
    handshake: Handshake
    tokenizer: Tokenizer
    max_context: int


@dataclass(frozen=True)
class Affinity:
    """Requests with the same key prefer the same worker, whose cache is then likely to hold their prefix."""

    key: bytes = b""
    slack: int = 0  # how many more requests than the least loaded that worker may have, and still be chosen


class Fleet:
    def __init__(self, patience: float) -> None:
        self.workers: list[Worker] = []
        self.tokenizers: dict[str, Tokenizer] = {}  # by fingerprint
        self.patience = patience  # seconds that a request waits for a worker to come back
        self._changed = asyncio.Event()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for worker in self.workers for name in worker.names))

    @property
    def ready(self) -> bool:
        """Every model has loaded once and some worker is up. One model's outage must not take the others offline."""
        loaded = {name for worker in self.workers if worker.handshake for name in worker.names}
        return loaded >= set(self.names) and any(worker.state == "ready" for worker in self.workers)

    def notify(self) -> None:
        """Call this when a worker has become ready."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    def model(self, name: str | None, tasks: Collection[Task] = tuple(ROUTE_OF)) -> Model:
        """The model of that name, or with no name the only one that does one of the route's `tasks`."""
        served = list(dict.fromkeys(worker.names[0] for worker in self.workers if worker.names))
        if not served:
            raise ApiError("No worker has reported yet. See /status.", status=503, code="no_worker")
        if name is None and len(served) > 1:
            name = self._only_model(served, tasks)
        workers = [worker for worker in self.workers if (name or served[0]) in worker.names]
        if not workers:
            message = f"The model {name!r} is not served here. Choose from: {', '.join(self.names)}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        worker = min(workers, key=lambda each: (each.state != "ready", each.handshake is None, each.load))
        if (handshake := worker.handshake) is None:
            raise ApiError(f"{worker.names[0]} is still loading. See /status.", status=503, code="model_loading")
        if handshake.task not in tasks:
            message = f"The task of {worker.names[0]} is {handshake.task}. Its route is {ROUTE_OF[handshake.task]}."
            raise ApiError(message, "model", code="wrong_route")
        context = min(each.handshake.max_context for each in workers if each.handshake)
        return Model(worker.names[0], handshake, self.tokenizers[handshake.fingerprint], context)

    async def available(self, fingerprint: str, name: str | None = None) -> list[Worker]:
        """The ready workers of a model, waiting for one if need be."""
        if ready := self._ready(fingerprint, name):
            return ready
        try:
            async with asyncio.timeout(self.patience):
                while not (ready := self._ready(fingerprint, name)):
                    await self.changed()
        except TimeoutError:
            message = f"No worker for this model came back within {self.patience:g} seconds. See /status."
            raise ApiError(message, status=503, code="no_worker") from None
        return ready

    @asynccontextmanager
    async def lease(self, fingerprint: str, name: str | None, affinity: Affinity) -> AsyncIterator[WorkerClient]:
        """The least loaded ready worker, for the length of the block."""
        ready = await self.available(fingerprint, name)
        least = min(worker.load for worker in ready)
        near = [worker for worker in ready if worker.load <= least + affinity.slack]
        worker = near[zlib.crc32(affinity.key) % len(near)]
        try:
            async with worker.lease() as client:
                yield client
        except WorkerLost as error:
            if worker.state == "ready" and worker.client is client:
                # Send it nothing new until a health check clears it. Its other streams may be fine.
                worker.state, worker.reason = "down", str(error)
            raise

    async def call(self, fingerprint: str, name: str | None, path: str, body: BaseModel) -> Any:
        """A request with a plain reply, tried on another worker if its own is lost."""
        for _ in range(MAX_ATTEMPTS):
            with suppress(WorkerLost):
                async with self.lease(fingerprint, name, Affinity()) as client:
                    return await client.call(path, body)
        raise gave_up()

    def _only_model(self, served: list[str], tasks: Collection[Task]) -> str:
        known = {worker.names[0]: worker.handshake.task for worker in self.workers if worker.handshake}
        fitting = [name for name in served if name not in known or known[name] in tasks]  # one still loading may fit
        if not fitting:
            routes = "; ".join(f"{name} is at {ROUTE_OF[task]}" for name, task in known.items())
            raise ApiError(f"No model here serves this route: {routes}.", "model", code="wrong_route")
        if len(fitting) > 1:
            raise ApiError(f"Set `model` to one of: {', '.join(fitting)}.", "model")
        return fitting[0]

    def _ready(self, fingerprint: str, name: str | None) -> list[Worker]:
        return [
            worker
            for worker in self.workers
            if worker.state == "ready"
            and worker.handshake is not None
            and worker.handshake.fingerprint == fingerprint
            and name in (None, worker.names[0])
        ]
