"""A real worker can't be made to drain for ever, so this one is only a process that says it does."""

import asyncio
import sys

import psutil

from gateway.fleet import local
from gateway.fleet.fleet import Fleet
from gateway.fleet.health import Monitor
from gateway.fleet.worker import Worker
from gateway.tasks import until
from workers.protocol.launch import Launch
from workers.protocol.settings import ModelSettings

LINGERER = """
import signal, socket, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
listener = socket.create_server(("127.0.0.1", 0))
print('{"port": %d}' % listener.getsockname()[1], flush=True)
time.sleep(120)
"""


def test_a_worker_that_never_ends_its_drain_is_killed_and_replaced(monkeypatch, tmp_path):
    spawn = asyncio.create_subprocess_exec
    monkeypatch.setattr(
        asyncio, "create_subprocess_exec", lambda *_, **options: spawn(sys.executable, "-c", LINGERER, **options)
    )
    monkeypatch.setattr(local, "LONGEST_EXIT", 0.1)
    launch = Launch(settings=ModelSettings(), folder=tmp_path, label="cpu")

    async def main():
        worker, order = Worker("worker-0"), local.Order(launch.settings, "", launch, {})
        kept = local.LocalWorker(worker, order, Monitor(Fleet(60), 60), grace=lambda: 0, insists=True)
        try:
            async with asyncio.timeout(60):
                await until(lambda: worker.client)
                first, worker.signalled = worker.pid, True
                await until(lambda: worker.pid not in (None, first))
            assert not psutil.pid_exists(first) and worker.restarts == 1
        finally:
            await kept.stop()

    asyncio.run(main())
