"""Keeps the fleet's picture of each worker true."""

import asyncio
import contextlib
import gc
import logging
import weakref
from functools import partial
from typing import Any, NoReturn

from pydantic import ValidationError

from gateway.errors import ApiError
from gateway.fleet.client import Unreachable, WorkerClient, WorkerLost
from gateway.fleet.failover import call
from gateway.fleet.fingerprints import match_releases
from gateway.fleet.fleet import Fleet
from gateway.fleet.silence import silence_limit
from gateway.fleet.worker import Worker
from gateway.text.tokenizer import Tokenizer
from workers.common.heap import trim_heap_later
from workers.protocol.messages import (
    ABANDON_SECONDS,
    VERSION,
    DrainRequest,
    EncodeRequest,
    Handshake,
    Health,
    TokenizerInfo,
)

log = logging.getLogger("baton")

INTERVAL = 0.5  # seconds between the checks of a worker that serves
QUICK_INTERVAL = 0.1  # and of any other, since requests may be waiting for it
BAD_REPLIES = (WorkerLost, ApiError, ValidationError)


class HealthMonitor:
    """The health checks, which drive each worker's state and fetch its handshake and tokenizer."""

    def __init__(self, fleet: Fleet, timeout: float) -> None:
        self.fleet = fleet
        self.timeout = timeout  # seconds of silence after which a worker counts as frozen
        self._building = asyncio.Lock()
        self._frozen = False

    async def watch(self, worker: Worker, client: WorkerClient, loaded: bool = False) -> NoReturn:
        """Use the worker at this address until cancelled. `loaded` says that it is known to have its model."""
        worker.client = client
        try:
            while True:
                await self._check(worker, client, loaded)
                self.forget_tokenizers()
                for _ in range(round(INTERVAL / QUICK_INTERVAL)):
                    await asyncio.sleep(QUICK_INTERVAL)
                    if not worker.serving:
                        break
        finally:
            worker.client = None
            worker.mark_down(worker.reason or "its process has ended")

    async def refresh(self) -> None:
        """Bring the ready workers' figures up to the moment. A slow worker keeps its last ones."""

        async def one(worker: Worker, client: WorkerClient) -> None:
            with contextlib.suppress(TimeoutError, *BAD_REPLIES):
                async with asyncio.timeout(1):
                    health = await _health(client)
                worker.stats = health.stats
                if health.state == "draining":
                    worker.mark_signalled()

        async with asyncio.TaskGroup() as group:
            for worker in self.fleet.workers:
                if worker.state == "ready" and worker.client:
                    group.create_task(one(worker, worker.client))

    def forget_tokenizers(self) -> None:
        """Free the tokenizers whose models are gone. A request that still runs keeps its own alive."""
        if gone := self.fleet.tokenizers.keys() - {worker.fingerprint for worker in self.fleet.workers}:
            for fingerprint in gone:
                del self.fleet.tokenizers[fingerprint]
            trim_heap_later()

    async def _check(self, worker: Worker, client: WorkerClient, loaded: bool) -> None:
        try:
            async with silence_limit(self.timeout) as silence:
                health = await _health(client)
            if worker.load and (health.instance != worker.instance or silence.seconds > ABANDON_SECONDS / 2):
                # No socket would tell: a restart or a partition can lose the close.
                self._lose(worker, "it was out of reach, and may have dropped its answers")
            worker.reported(health)
            if health.state == "down":
                self._lose(worker, "a step has taken longer than --step-timeout", stuck=True)
            elif health.instance == worker.instance:
                await self._place(worker, client, health)
            elif health.state == "ready":
                await self._greet(worker, client, health)
                await self._place(worker, client, health)
            elif health.state == "draining":
                worker.mark_draining()
            else:
                worker.mark_loading()
        except TimeoutError:
            # Loading can hold Python's lock for long, so silence proves nothing until the worker has loaded.
            if loaded or worker.state != "loading":
                self._lose(worker, f"it has not answered for {self.timeout:g} seconds", stuck=True)
        except BAD_REPLIES as error:
            if worker.signalled and not worker.load and isinstance(error, Unreachable):
                worker.mark_down("it has drained")
            else:
                self._lose(worker, str(error))

    async def _greet(self, worker: Worker, client: WorkerClient, health: Health) -> None:
        if worker.state == "ready":  # another process has taken its address
            worker.mark_loading()
        handshake = Handshake.model_validate(await self._call(client, "/handshake"))
        await self._learn_tokenizer(client, handshake)
        replaced = worker.handshake
        worker.greeted(handshake, health.instance)
        match_releases(self.fleet.workers, replaced)
        label = worker.label or "+".join(dict.fromkeys(handshake.deployment.device_map.values()))
        for line in handshake.deployment.describe(worker.names[0], label, handshake.max_context):
            log.info("%s: %s", worker.id, line)
        for name, info in handshake.adapters.items():
            for line in info.describe(name):
                log.info("%s:   %s", worker.id, line)

    async def _place(self, worker: Worker, client: WorkerClient, health: Health) -> None:
        """Put a healthy worker to use. One that is leaving hands its answers over, or finishes them if it must."""
        if health.state == "draining" and not worker.signalled:
            worker.mark_signalled()
            await self.refresh()  # the others may have had the same signal
        if worker.leaving and self.fleet.has_replica(worker):
            worker.hand_over()
        else:
            if worker.signalled and (self.fleet.stopping or self.fleet.needs(worker)):
                await self._call(client, "/drain", DrainRequest(action="stay"))
            was = worker.state
            worker.mark_ready()
            if was != "ready":
                self.fleet.notify()

    async def _learn_tokenizer(self, client: WorkerClient, handshake: Handshake) -> None:
        async with self._building:
            if handshake.fingerprint not in self.fleet.tokenizers:
                info = TokenizerInfo.model_validate(await self._call(client, "/tokenizer"))
                remote = partial(_encode_remotely, self.fleet, handshake.fingerprint)
                tokenizer = await asyncio.to_thread(Tokenizer, info, handshake.vocab_size, remote)
                self.fleet.tokenizers[handshake.fingerprint] = tokenizer
                largest = tokenizer if tokenizer.local is None else tokenizer.local
                weakref.finalize(largest, log.debug, "Freed the tokenizer of %s", handshake.fingerprint).atexit = False
                del info
                self._freeze_once()
                trim_heap_later()

    def _freeze_once(self) -> None:
        """Keep collections from walking all of transformers. Later, this would stall streams and keep their garbage."""
        if not self._frozen:
            self._frozen = True
            gc.collect()
            gc.freeze()

    async def _call(self, client: WorkerClient, path: str, body: DrainRequest | None = None) -> Any:
        async with silence_limit(self.timeout):
            return await client.call(path, body)

    def _lose(self, worker: Worker, reason: str, stuck: bool = False) -> None:
        if reason != worker.reason:
            log.warning("%s is down: %s", worker.id, reason)
        if stuck:
            worker.mark_stuck(reason)
        else:
            worker.mark_down(reason)


async def _health(client: WorkerClient) -> Health:
    body = await client.call("/health", accept=(200, 503))
    if isinstance(body, dict) and "withheld" in body:
        raise WorkerLost(str(body["withheld"]))
    if not isinstance(body, dict) or "protocol" not in body:
        raise WorkerLost(f"{client.url} is not a Baton worker")
    if body["protocol"] != VERSION:
        raise WorkerLost(f"it speaks protocol {body['protocol']} and this gateway {VERSION}; run one version of Baton")
    return Health.model_validate(body)


async def _encode_remotely(fleet: Fleet, fingerprint: str, request: EncodeRequest) -> list[int]:
    ids: list[int] = await call(fleet, fingerprint, None, "/encode", request)
    return ids
