"""The workers, the models that they serve, and which worker gets a request."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass

from gateway.errors import ApiError
from gateway.fleet.worker import Worker
from gateway.text.tokenizer import Tokenizer
from workers.protocol.messages import Handshake
from workers.protocol.settings import Task

ROUTE_OF: dict[Task, str] = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/classify",
    "tag": "/classify",
}


@dataclass(frozen=True)
class Model:
    """What one request runs on from start to end: any worker with this name and fingerprint."""

    name: str
    handshake: Handshake
    tokenizer: Tokenizer
    max_context: int


class Fleet:
    def __init__(self, patience: float) -> None:
        self.workers: list[Worker] = []
        self.tokenizers: dict[str, Tokenizer] = {}  # by fingerprint
        self.patience = patience  # seconds that a request waits for a worker to come back
        self._changed = asyncio.Event()
        self._closed = False
        self.quarantine = asyncio.Lock()  # requests that may be killing workers take turns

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
        workers = [worker for worker in self.workers if (served[0] if name is None else name) in worker.names]
        if not workers:
            message = f"The model {name!r} is not served here. Choose from: {', '.join(self.names)}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        worker = min(workers, key=lambda each: (each.state != "ready", each.handshake is None, each.load))
        if (handshake := worker.handshake) is None:
            if all(each.state == "down" for each in workers):
                raise ApiError(
                    f"No worker of {worker.names[0]} can be used. See /status.", status=503, code="no_worker"
                )
            raise ApiError(f"{worker.names[0]} is still loading. See /status.", status=503, code="model_loading")
        if handshake.task not in tasks:
            message = f"The task of {worker.names[0]} is {handshake.task}. Its route is {ROUTE_OF[handshake.task]}."
            raise ApiError(message, "model", code="wrong_route")
        context = min(each.handshake.max_context for each in workers if each.handshake)
        return Model(worker.names[0], handshake, self.tokenizers[handshake.fingerprint], context)

    async def ready_model(self, name: str | None, tasks: Collection[Task]) -> Model:
        """As `model`, once one of its workers is ready: one that comes back may bring other weights."""
        served = self.model(name, tasks).name
        await self._wait_for(lambda worker: worker.names[0] == served)
        return self.model(served, tasks)

    async def available(self, fingerprint: str, name: str | None = None) -> list[Worker]:
        """The ready workers of a model, waiting for one if need be."""
        return await self._wait_for(
            lambda worker: worker.fingerprint == fingerprint and name in (None, worker.names[0])
        )

    def close(self) -> None:
        """End every request with an error."""
        self._closed = True
        for worker in self.workers:
            worker.mark_down("the gateway is stopping")
        self.notify()

    async def _wait_for(self, fits: Callable[[Worker], bool]) -> list[Worker]:
        deadline = asyncio.get_running_loop().time() + self.patience
        while not self._closed:
            if ready := [worker for worker in self.workers if worker.state == "ready" and fits(worker)]:
                return ready
            try:
                async with asyncio.timeout_at(deadline):
                    await self.changed()
            except TimeoutError:
                message = f"No worker for this model came back within {self.patience:g} seconds. See /status."
                raise ApiError(message, status=503, code="no_worker") from None
        raise ApiError("The server is stopping. Send the request again.", status=503, code="shutting_down")

    def _only_model(self, served: list[str], tasks: Collection[Task]) -> str:
        known = {worker.names[0]: worker.handshake.task for worker in self.workers if worker.handshake}
        fitting = [name for name in served if name not in known or known[name] in tasks]  # one still loading may fit
        if not fitting:
            routes = "; ".join(f"{name} is at {ROUTE_OF[task]}" for name, task in known.items())
            raise ApiError(f"No model here serves this route: {routes}.", "model", code="wrong_route")
        if len(fitting) > 1:
            raise ApiError(f"Set `model` to one of: {', '.join(fitting)}.", "model")
        return fitting[0]
