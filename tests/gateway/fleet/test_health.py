"""What the health monitor costs the streams around it."""

import asyncio
import contextlib
import gc
import weakref

from gateway.fleet.client import WorkerClient
from gateway.fleet.fleet import Fleet
from gateway.fleet.health import HealthMonitor
from gateway.fleet.worker import Worker
from gateway.supervisor.source import poll_until
from tests.support.scripted import ScriptedWorker


def test_after_the_start_tokenizers_come_and_go_with_no_collection():
    monitor, collections = HealthMonitor(Fleet(60), 60), []

    async def come_and_go(url):
        monitor.fleet.workers.append(worker := Worker("a"))
        with contextlib.closing(WorkerClient(url, None)) as client:
            watching = asyncio.create_task(monitor.watch(worker, client))
            await poll_until(lambda: worker.serving)
            tokenizer = monitor.fleet.tokenizers["scripted"]
            parts = [weakref.ref(each) for each in (tokenizer, tokenizer.local, tokenizer.vocabulary)]
            del tokenizer
            watching.cancel()
            await asyncio.wait([watching])
        monitor.fleet.workers.clear()
        monitor.forget_tokenizers()
        await asyncio.get_running_loop().shutdown_default_executor()  # the thread that built it may still hold it
        assert [part() for part in parts] == [None] * 3

    with ScriptedWorker() as process:
        gc.disable()
        try:
            asyncio.run(come_and_go(process.url))
            gc.callbacks.append(note := lambda phase, info: collections.append(info))
            asyncio.run(come_and_go(process.url))
            gc.callbacks.remove(note)
        finally:
            gc.enable()
    assert collections == []
