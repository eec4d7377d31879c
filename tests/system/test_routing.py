"""Routing decisions in states that real processes pass through too quickly to be caught in."""

import asyncio
import socket

import pytest

from gateway.errors import ApiError
from gateway.fleet.attempts import call
from gateway.fleet.client import WorkerClient
from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Worker
from workers.protocol.deployment import Deployment
from workers.protocol.messages import EncodeRequest, Handshake


def add(fleet, name, fingerprint="old", client=None):
    worker = Worker(name, ["model"])
    deployment = Deployment(device_map={}, dtype="float32", weight_bytes=0)
    fields = {"vocab_size": 9, "max_context": 9, "stop_ids": [], "sampling": {}, "deployment": deployment}
    worker.handshake, worker.state, worker.client = (
        Handshake(fingerprint=fingerprint, **fields),
        "ready",
        client or name,
    )
    fleet.workers.append(worker)
    fleet.tokenizers[fingerprint] = None
    fleet.notify()
    return worker


def test_workers_that_were_already_dead_are_not_blamed_on_the_request():
    async def main(port):
        fleet = Fleet(0.1)
        for name in "abcd":
            add(fleet, name, client=WorkerClient(f"http://127.0.0.1:{port}", None))
        with pytest.raises(ApiError, match="came back"):
            await call(fleet, "old", None, "/encode", EncodeRequest())

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        asyncio.run(main(deaf.getsockname()[1]))


def test_a_request_that_waits_for_a_worker_takes_the_weights_that_come_back():
    async def main():
        fleet = Fleet(60)
        add(fleet, "a").mark_down("gone")
        waiting = asyncio.create_task(fleet.ready_model("model", ["generate"]))
        await asyncio.sleep(0)
        add(fleet, "b", "new")
        assert (await waiting).handshake.fingerprint == "new"

    asyncio.run(main())
