"""The workers, the models that they serve, and which of them requests still need."""

import asyncio
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gateway.errors import ApiError
from gateway.fleet.fingerprints import note_mismatch
from gateway.fleet.worker import Worker
from gateway.text.tokenizer import Tokenizer
from workers.common.fair_pool import FairLock
from workers.common.settings import Task
from workers.protocol.messages import Handshake

IDLE_SECONDS = 30  # a request that leaves a worker unused for this long is only waiting for its client to read
WAKE_ATTEMPTS = 2  # failed ones, after which a job that waits is told why

ROUTE_OF: dict[Task, str] = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/classify",
    "tag": "/classify",
}


@dataclass(frozen=True)
class ServedModel:
    """What one request runs on from start to end: any worker with this name, fingerprint and adapter."""

    name: str
    handshake: Handshake
    tokenizer: Tokenizer
    max_context: int
    adapter: str = ""  # the digest of its LoRA adapter, if it has one
    adapter_name: str = ""

    @property
    def public_name(self) -> str:
        """What replies, usage and the requests' metrics call it."""
        return self.adapter_name or self.name


@dataclass(frozen=True)
class Outage:
    """What a reload of local workers means for requests."""

    names: set[str]  # the models whose workers have had to make room for their successors
    dropped: set[str]  # the models that it removes
    timeout: float  # seconds that a request waits for one of `names`


@dataclass(frozen=True, eq=False, slots=True)
class ModelRef:
    """One request's tie to the model that it was tokenised for.

    It needs that model before its first answer begins and between its answers too, when no worker counts it as load.
    """

    model: ServedModel
    began: float = field(default_factory=time.monotonic)


class Fleet:
    """Every worker that the gateway knows of."""

    def __init__(self, failover_timeout: float) -> None:
        self.workers: list[Worker] = []
        self.tokenizers: dict[str, Tokenizer] = {}  # by fingerprint
        self.failover_timeout = failover_timeout  # seconds that a request waits for a worker to come back
        self.quarantine = FairLock()  # requests that may be killing workers take turns
        self.stopping = False  # the gateway has had SIGTERM
        self.refusing = False  # and new requests would have too little of its grace time
        self._refs: set[ModelRef] = set()
        self._outage: Outage | None = None
        self._changed = asyncio.Event()
        self._started = self._closed = False

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for worker in self.workers if worker.listed for name in worker.all_names))

    @property
    def ready(self) -> bool:
        """Whether every model of the start has loaded, and a worker is up, asleep or being replaced.

        One model's outage must not take the others offline, and nor must a model that joins later.
        """
        serving = any(worker.on_call for worker in self.workers)
        if serving and not self._started:
            loaded = {name for worker in self.workers if worker.handshake for name in worker.all_names}
            self._started = loaded >= set(self.names)
        return self._started and not self.stopping and (serving or bool(self._outage and self._outage.names))

    def notify(self) -> None:
        """Wake those who wait, since a worker has become ready or the list of models has changed."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    def model(self, name: str | None, tasks: Collection[Task] = tuple(ROUTE_OF)) -> ServedModel:
        """The model of that name, or with no name the only one that does one of the route's `tasks`."""
        listed = [worker for worker in self.workers if worker.listed and worker.names]
        served = list(dict.fromkeys(worker.names[0] for worker in listed))
        if not served:
            raise ApiError("No worker has reported yet. See /status.", status=503, code="no_worker")
        if name is None:
            name = served[0] if len(served) == 1 else self._only_model(served, tasks)
        if not (workers := [worker for worker in listed if name in worker.all_names]):
            message = f"The model {name[:200]!r} is not served here. Choose from: {', '.join(self.names)}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        worker = min(workers, key=lambda w: (not w.on_call, w.state != "ready", w.handshake is None, w.load))
        if (handshake := worker.handshake) is None:
            if all(each.state == "down" for each in workers):
                raise ApiError(
                    f"No worker of {worker.names[0]} can be used. See /status.", status=503, code="no_worker"
                )
            raise ApiError(f"{worker.names[0]} is still loading. See /status.", status=503, code="model_loading")
        if handshake.task not in tasks:
            message = f"The task of {worker.names[0]} is {handshake.task}. Its route is {ROUTE_OF[handshake.task]}."
            raise ApiError(message, "model", code="wrong_route")
        replicas = [each for each in workers if each.fingerprint == handshake.fingerprint and not each.retired]
        context = min(each.max_context for each in [worker, *replicas])
        adapter = (worker.adapters[name], name) if name in worker.adapters else ()
        return ServedModel(worker.names[0], handshake, self.tokenizers[handshake.fingerprint], context, *adapter)

    def takes_requests(self, model: ServedModel) -> bool:
        """Whether a worker would begin a new request for this model, now or on waking."""
        if self._closed:
            raise shutting_down()
        # systemd signals the gateway and its workers together, and then those that are leaving must do.
        needs = model.handshake.fingerprint, model.name, 0, model.adapter
        return any(worker.on_call or self.stopping for worker in self._usable(*needs) + self._dormant(*needs))

    @contextmanager
    def holding(self, model: ServedModel) -> Iterator[None]:
        """Keep the last worker of this model from being let go while the block runs."""
        self._refs.add(ref := ModelRef(model))
        try:
            yield
        finally:
            self._refs.remove(ref)

    async def available(
        self, fingerprint: str, name: str | None = None, tokens: int = 0, adapter: str = ""
    ) -> list[Worker]:
        """The workers that can go on with a request of so many tokens, waiting for one if need be."""
        arrived = began = time.monotonic()
        failed_wakes, awaited = 0, set[Worker]()
        while not self._closed:
            if ready := self._usable(fingerprint, name, tokens, adapter):
                return [worker for worker in ready if worker.serving] or ready
            if sleepers := self._dormant(fingerprint, name, tokens, adapter):
                failed = await self._wait_for_wake(sleepers, arrived)
                if (failed_wakes := failed_wakes + len(failed)) >= WAKE_ATTEMPTS:
                    message = f"{failed[0].names[0]} could not be woken. {failed[0].reason}"
                    raise ApiError(message, status=503, code="no_worker")
                began = time.monotonic()
                awaited.update(sleepers)
            elif changed := [each for each in awaited if each.serving]:  # so it suited the job only before it slept
                message = f"{changed[0].names[0]} has woken with other files, or less context. Send the request again."
                raise ApiError(message, status=503, code="model_loading", retry_after=1)
            else:
                note_mismatch(self.workers, fingerprint, name)
                began = await self.wait_for_worker(name, began)
        raise shutting_down()

    async def _wait_for_wake(self, sleepers: list[Worker], since: float) -> list[Worker]:
        """Ask for one of these to wake, and wait for a change. Returns those that have failed to meanwhile.

        It has no timeout, since a turn always comes: answers end, and so does a load that makes no progress.
        """
        job, failures = object(), {worker: worker.failed_wakes for worker in sleepers}
        for worker in sleepers:
            worker.waiters[job] = since
        try:
            await self.changed()
        finally:
            for worker in sleepers:
                del worker.waiters[job]
        return [worker for worker in sleepers if worker.failed_wakes > failures[worker]]

    async def wait_for_worker(self, name: str | None, began: float) -> float:
        """Wait for a change, or raise at the timeout. Returns `began`, which the end of an outage puts forward."""
        outage = self._outage if self._outage and name in self._outage.names else None
        timeout = outage.timeout if outage else self.failover_timeout
        try:
            async with asyncio.timeout(began + timeout - time.monotonic()):
                await self.changed()
        except TimeoutError:
            if outage:
                message = f"{name} is being replaced, which has taken over {timeout:g} seconds. See /status."
                raise ApiError(message, status=503, code="model_loading") from None
            message = f"No worker for this model came back within {timeout:g} seconds. See /status."
            raise ApiError(message, status=503, code="no_worker") from None
        return time.monotonic() if outage and outage is not self._outage else began

    def has_replica(self, worker: Worker) -> bool:
        """Whether another worker, which is staying, can take all that this one could."""
        fingerprint, name = worker.fingerprint or "", worker.names[0]
        context = max((ref.model.max_context for ref in self._refs_to(worker)), default=0)
        needed = {ref.model.adapter for ref in self._refs_to(worker)} or {""}
        return all(any(each.serving for each in self._usable(fingerprint, name, context, one)) for one in needed)

    def uses(self, adapter: str) -> bool:
        """Whether a request that has begun is for the adapter with this digest."""
        return any(ref.model.adapter == adapter for ref in self._refs)

    def needs(self, worker: Worker) -> bool:
        """Whether some request would suffer if this worker stopped now."""
        if worker.load or worker.waiters:
            return True
        if worker.fingerprint is None or self.has_replica(worker):
            return False
        refs = self._refs_to(worker)
        idle = time.monotonic() - max([worker.last_used, *(ref.began for ref in refs)])
        return bool(refs) and idle < IDLE_SECONDS + (0 if worker.state == "ready" else self.failover_timeout)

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

    def _usable(self, fingerprint: str, name: str | None, tokens: int = 0, adapter: str = "") -> list[Worker]:
        return [worker for worker in self.workers if worker.can_run(fingerprint, name, tokens, adapter)]

    def _dormant(self, fingerprint: str, name: str | None, tokens: int = 0, adapter: str = "") -> list[Worker]:
        return [
            worker for worker in self.workers if worker.dormant and worker.suits(fingerprint, name, tokens, adapter)
        ]

    def _refs_to(self, worker: Worker) -> list[ModelRef]:
        named = (ref for ref in self._refs if ref.model.name == worker.names[0] and worker.holds(ref.model.adapter))
        return [ref for ref in named if worker.answers_to(ref.model.handshake.fingerprint)]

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


def shutting_down() -> ApiError:
    return ApiError("The server is stopping. Send the request again.", status=503, code="shutting_down", retry_after=1)
