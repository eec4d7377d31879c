"""The workers, the models that they serve, and which worker gets a request."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from gateway.errors import ApiError
from gateway.fleet.holds import Holds
from gateway.fleet.worker import Worker
from gateway.text.tokenizer import Tokenizer
from workers.protocol.messages import Handshake
from workers.protocol.settings import Task

IDLE_SECONDS = 30  # a request that leaves a worker unused for this long is only waiting for its client to read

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


@dataclass(frozen=True)
class Outage:
    """What a reload of local workers means for requests."""

    names: set[str]  # the models whose workers have had to make room for their successors
    dropped: set[str]  # the models that it removes
    patience: float


class Fleet:
    def __init__(self, patience: float) -> None:
        self.workers: list[Worker] = []
        self.tokenizers: dict[str, Tokenizer] = {}  # by fingerprint
        self.patience = patience  # seconds that a request waits for a worker to come back
        self.quarantine = asyncio.Lock()  # requests that may be killing workers take turns
        self.stopping = False  # the gateway has had SIGTERM
        self.refusing = False  # and new requests would have too little of its grace time
        self._holds = Holds()
        self._outage: Outage | None = None
        self._changed = asyncio.Event()
        self._started = self._closed = False

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for worker in self.workers if worker.listed for name in worker.names))

    @property
    def ready(self) -> bool:
        """Every model of the start has loaded, and a worker is up or being replaced.

        One model's outage must not take the others offline, and nor must a model that joins later.
        """
        serving = any(worker.serving for worker in self.workers)
        if serving and not self._started:
            loaded = {name for worker in self.workers if worker.handshake for name in worker.names}
            self._started = loaded >= set(self.names)
        return self._started and not self.stopping and (serving or bool(self._outage and self._outage.names))

    def notify(self) -> None:
        """Call this when a worker has become ready, or the list of models has changed."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    def model(self, name: str | None, tasks: Collection[Task] = tuple(ROUTE_OF)) -> Model:
        """The model of that name, or with no name the only one that does one of the route's `tasks`."""
        listed = [worker for worker in self.workers if worker.listed and worker.names]
        served = list(dict.fromkeys(worker.names[0] for worker in listed))
        if not served:
            raise ApiError("No worker has reported yet. See /status.", status=503, code="no_worker")
        if name is None:
            name = served[0] if len(served) == 1 else self._only_model(served, tasks)
        if not (workers := [worker for worker in listed if name in worker.names]):
            message = f"The model {name[:200]!r} is not served here. Choose from: {', '.join(self.names)}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        worker = min(workers, key=lambda w: (not w.serving, w.state != "ready", w.handshake is None, w.load))
        if (handshake := worker.handshake) is None:
            if all(each.state == "down" for each in workers):
                raise ApiError(
                    f"No worker of {worker.names[0]} can be used. See /status.", status=503, code="no_worker"
                )
            raise ApiError(f"{worker.names[0]} is still loading. See /status.", status=503, code="model_loading")
        if handshake.task not in tasks:
            message = f"The task of {worker.names[0]} is {handshake.task}. Its route is {ROUTE_OF[handshake.task]}."
            raise ApiError(message, "model", code="wrong_route")
        twins = [each for each in workers if each.fingerprint == handshake.fingerprint and not each.retired]
        context = min(each.max_context for each in [worker, *twins])
        return Model(worker.names[0], handshake, self.tokenizers[handshake.fingerprint], context)

    async def when_ready(self, model: Model, find_again: Callable[[], Model]) -> Model:
        """Wait until a worker takes new requests. One that comes back may bring other weights, or other names."""
        began, refused = time.monotonic(), self.refusing
        while not (refused or self._closed):
            # systemd signals the gateway and its workers together, and then those that are leaving must do.
            if any(worker.serving or self.stopping for worker in self._usable(model.handshake.fingerprint, model.name)):
                return model
            began = await self._wait(model.name, began)
            model = find_again()
        raise _stopping()

    def holding(self, model: Model) -> AbstractContextManager[None]:
        """While the block runs, the last worker of this model is not let go."""
        return self._holds.hold(model.handshake.fingerprint, model.name, model.max_context)

    async def available(self, fingerprint: str, name: str | None = None, tokens: int = 0) -> list[Worker]:
        """The workers that can go on with a request of so many tokens, waiting for one if need be."""
        began = time.monotonic()
        while not self._closed:
            if ready := self._usable(fingerprint, name, tokens):
                return [worker for worker in ready if worker.serving] or ready
            began = await self._wait(name, began)
        raise _stopping()

    def has_stand_in(self, worker: Worker) -> bool:
        """Whether another worker, which is staying, can take all that this one could."""
        fingerprint, name = worker.fingerprint or "", worker.names[0]
        context = self._holds.context(fingerprint, name)
        return any(each.serving for each in self._usable(fingerprint, name, context))

    def needs(self, worker: Worker) -> bool:
        """Whether some request would suffer if this worker stopped now."""
        if worker.load:
            return True
        if worker.fingerprint is None or self.has_stand_in(worker):
            return False
        holds = self._holds.of(worker.fingerprint, worker.names[0])
        idle = time.monotonic() - max([worker.last_used, *(hold.began for hold in holds)])
        return bool(holds) and idle < IDLE_SECONDS + (0 if worker.state == "ready" else self.patience)

    @contextmanager
    def during(self, outage: Outage) -> Iterator[None]:
        self._outage = outage
        try:
            yield
        finally:
            self._outage = None
            self.notify()

    def close(self) -> None:
        """End every request with an error."""
        self._closed = self.refusing = True
        for worker in self.workers:
            worker.mark_down("the gateway is stopping")
        self.notify()

    def _usable(self, fingerprint: str, name: str | None, tokens: int = 0) -> list[Worker]:
        return [worker for worker in self.workers if worker.can_run(fingerprint, name, tokens)]

    async def _wait(self, name: str | None, began: float) -> float:
        """Wait for a change. Returns when the wait counts as begun, which the end of an outage puts forward."""
        outage = self._outage if self._outage and name in self._outage.names else None
        patience = outage.patience if outage else self.patience
        try:
            async with asyncio.timeout(began + patience - time.monotonic()):
                await self.changed()
        except TimeoutError:
            if outage:
                message = f"{name} is being replaced, which has taken over {patience:g} seconds. See /status."
                raise ApiError(message, status=503, code="model_loading") from None
            message = f"No worker for this model came back within {patience:g} seconds. See /status."
            raise ApiError(message, status=503, code="no_worker") from None
        return time.monotonic() if outage and outage is not self._outage else began

    def _only_model(self, served: list[str], tasks: Collection[Task]) -> str:
        known = {each.names[0]: each.handshake.task for each in self.workers if each.handshake and each.listed}
        fitting = [name for name in served if name not in known or known[name] in tasks]  # one still loading may fit
        if not fitting:
            routes = "; ".join(f"{name} is at {ROUTE_OF[task]}" for name, task in known.items())
            raise ApiError(f"No model here serves this route: {routes}.", "model", code="wrong_route")
        if self._outage:  # halfway through a swap, a model and its successor are both here
            fitting = [name for name in fitting if name not in self._outage.dropped] or fitting
        if len(fitting) > 1:
            raise ApiError(f"Set `model` to one of: {', '.join(fitting)}.", "model")
        return fitting[0]


def _stopping() -> ApiError:
    return ApiError("The server is stopping. Send the request again.", status=503, code="shutting_down", retry_after=1)
