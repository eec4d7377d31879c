"""Keeps the fleet's picture of each worker true."""

import asyncio
import contextlib
import gc
import logging
import time
from functools import partial
from typing import NoReturn

from pydantic import ValidationError

from gateway.errors import ApiError
from gateway.fleet.attempts import call
from gateway.fleet.client import Unreached, WorkerClient, WorkerLost
from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Worker
from gateway.text.tokenizer import Tokenizer
from workers.protocol.draining import ABANDON_SECONDS, DrainRequest
from workers.protocol.heap import trim_heap
from workers.protocol.messages import VERSION, EncodeRequest, Handshake, Health, TokenizerInfo

log = logging.getLogger("baton")

INTERVAL = 0.5  # seconds between the checks of a worker that serves
QUICK_INTERVAL = 0.1  # and of any other, since requests may be waiting for it
BAD_REPLIES = (WorkerLost, ApiError, ValidationError)
FINISHING = "it is finishing requests that no other worker can take"


class Monitor:
    def __init__(self, fleet: Fleet, timeout: float) -> None:
        self.fleet = fleet
        self.timeout = timeout  # seconds of silence after which a worker counts as frozen
        self._building = asyncio.Lock()

    async def watch(self, worker: Worker, client: WorkerClient) -> NoReturn:
        """Use the worker at this address until cancelled."""
        worker.client = client
        try:
            while True:
                await self._check(worker, client)
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError  # Python 3.11's wait_for loses one that comes as its call returns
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
                health = await asyncio.wait_for(_health(client), 1)
                worker.stats = health.stats
                worker.signalled |= health.state == "draining"

        ready = [worker for worker in self.fleet.workers if worker.state == "ready"]
        await asyncio.gather(*(one(worker, worker.client) for worker in ready if worker.client))

    def forget_tokenizers(self) -> None:
        """Free those whose models are gone. A request that still runs keeps its own alive."""
        if gone := self.fleet.tokenizers.keys() - {worker.fingerprint for worker in self.fleet.workers}:
            for fingerprint in gone:
                del self.fleet.tokenizers[fingerprint]
                log.debug("Freed the tokenizer of %s", fingerprint)
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            trim_heap()

    async def _check(self, worker: Worker, client: WorkerClient) -> None:
        try:
            asked = time.monotonic()
            health = await asyncio.wait_for(_health(client), self.timeout)
            if worker.load and (health.instance != worker.instance or time.monotonic() - asked > ABANDON_SECONDS / 2):
                # No socket would tell: a restart or a partition can lose the close.
                self._lose(worker, "it was out of reach, and may have dropped its answers")
            worker.pid, worker.names, worker.stats = health.pid, health.names, health.stats
            worker.devices = health.devices
            if health.state == "down":
                self._lose(worker, "a step has taken longer than --step-timeout", stuck=True)
            elif health.instance == worker.instance:
                await self._place(worker, client, health)
            elif health.state == "ready":
                await self._welcome(worker, client, health)
                await self._place(worker, client, health)
            else:
                worker.state, worker.reason = health.state, None
        except TimeoutError:
            # Loading can hold Python's lock for long, so silence proves nothing until the worker has been ready.
            if worker.state != "loading":
                self._lose(worker, f"it has not answered for {self.timeout:g} seconds", stuck=True)
        except BAD_REPLIES as error:
            if worker.signalled and not worker.load and isinstance(error, Unreached):
                worker.mark_down("it has drained")
            else:
                self._lose(worker, str(error))

    async def _welcome(self, worker: Worker, client: WorkerClient, health: Health) -> None:
        if worker.state == "ready":  # another process has taken its address
            worker.state = "loading"
        handshake = Handshake.model_validate(await asyncio.wait_for(client.call("/handshake"), self.timeout))
        await self._learn_tokenizer(client, handshake)
        worker.handshake, worker.instance, worker.signalled = handshake, health.instance, False
        label = worker.label or "+".join(dict.fromkeys(handshake.deployment.device_map.values()))
        for line in handshake.deployment.describe(worker.names[0], label, handshake.max_context):
            log.info("%s: %s", worker.id, line)

    async def _place(self, worker: Worker, client: WorkerClient, health: Health) -> None:
        """Put a healthy worker to use. One that is leaving hands its answers over, or finishes them if it must."""
        if health.state == "draining" and not worker.signalled:
            worker.signalled = True
            await self.refresh()  # the others may have had the same signal
        if worker.leaving and self.fleet.has_stand_in(worker):
            worker.state, worker.reason = "draining", None
            if worker.load:
                await asyncio.wait_for(client.call("/drain", DrainRequest(action="hand_over")), self.timeout)
        else:
            if worker.signalled and (self.fleet.stopping or self.fleet.needs(worker)):
                await asyncio.wait_for(client.call("/drain", DrainRequest(action="stay")), self.timeout)
            was = worker.state
            worker.state, worker.reason = "ready", FINISHING if worker.leaving else None
            if was != "ready":
                self.fleet.notify()

    async def _learn_tokenizer(self, client: WorkerClient, handshake: Handshake) -> None:
        async with self._building:
            if handshake.fingerprint not in self.fleet.tokenizers:
                info = TokenizerInfo.model_validate(await asyncio.wait_for(client.call("/tokenizer"), self.timeout))
                remote = partial(_encode_remotely, self.fleet, handshake.fingerprint)
                tokenizer = await asyncio.to_thread(Tokenizer, info, handshake.vocab_size, remote)
                self.fleet.tokenizers[handshake.fingerprint] = tokenizer
                del info
                trim_heap()
                gc.freeze()  # or each full collection walks the vocabulary and all of transformers

    def _lose(self, worker: Worker, reason: str, stuck: bool = False) -> None:
        if reason != worker.reason:
            log.warning("%s is down: %s", worker.id, reason)
        worker.mark_down(reason)
        if stuck:
            worker.stuck.set()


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
