"""A real worker can't be made to linger in these ways, so this one is only a process that gives a port."""

import asyncio

import psutil
import pytest

from gateway.config import ServerSettings
from gateway.fleet.fleet import Fleet
from gateway.fleet.health import HealthMonitor
from gateway.fleet.worker import Worker
from gateway.supervisor import local
from gateway.supervisor.source import poll_until
from workers.common.child import Child
from workers.common.settings import ModelSettings
from workers.protocol.launch import Launch

LINGERER = """
import signal, socket, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
listener = socket.create_server(("127.0.0.1", 0))
print('{"port": %d}' % listener.getsockname()[1], flush=True)
AFTERWARDS
time.sleep(120)
"""


@pytest.mark.parametrize(
    ("afterwards", "signalled", "settings", "words"),
    [
        ("", True, {"shutdown_timeout": 0}, "has not exited after its --shutdown-timeout"),
        ("", False, {"worker_timeout": 0.2}, "ended because it has not answered"),
        ("listener.close()", False, {"load_timeout": 1}, "ended because it stayed down"),
    ],
    ids=["drains for ever", "freezes before its handshake", "stops listening"],
)
def test_a_worker_that_lingers_is_killed_and_replaced(
    monkeypatch, tmp_path, caplog, afterwards, signalled, settings, words
):
    (tmp_path / "lingerer.py").write_text(LINGERER.replace("AFTERWARDS", afterwards))
    settings = ServerSettings(**{"worker_timeout": 600, "load_timeout": 600} | settings)
    monkeypatch.setattr(local, "Child", lambda *_, env: Child("lingerer", env={"PYTHONPATH": str(tmp_path)}))
    monkeypatch.setattr(local, "LONGEST_EXIT", 0.1)
    launch = Launch(settings=ModelSettings(), folder=tmp_path, label="cpu")

    async def main():
        worker, spec = Worker("worker-0"), local.WorkerSpec(launch.settings, "", launch, {})
        monitor = HealthMonitor(Fleet(60), settings.worker_timeout)
        kept = local.LocalWorker(worker, spec, monitor, lambda: settings, retry_first_start=True)
        try:
            async with asyncio.timeout(60):
                await poll_until(lambda: worker.client)
                first = worker.pid
                if signalled:
                    worker.mark_signalled()
                await poll_until(lambda: worker.pid not in (None, first))
            assert not psutil.pid_exists(first) and worker.restarts == 1 and words in caplog.text
        finally:
            await kept.stop()

    asyncio.run(main())
