"""A worker process: the engine on the main thread, and HTTP on another."""

import gc
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import NoReturn

import orjson

from workers import remote_code
from workers.app import Service, WorkerApp
from workers.engine.stepping import StepLoop
from workers.protocol.draining import ABANDON_SECONDS
from workers.protocol.errors import StartupError
from workers.protocol.heap import trim_heap
from workers.protocol.launch import Launch
from workers.protocol.settings import ModelSettings
from workers.protocol.transport import http_server, is_loopback, listen, run_loop

log = logging.getLogger("baton")

STUCK_NOTICE_SECONDS = 2  # a few health checks, in which gateways see `down` and why


def run_alone(settings: ModelSettings, host: str, port: int, secret: str | None, grace: float) -> NoReturn:
    """`baton worker`."""
    if not secret and not is_loopback(host):
        raise StartupError(f"A worker on {host} needs a secret. Set BATON_WORKER_SECRET here and on the gateway.")
    app = WorkerApp(settings, secret)
    app.drain.on_signals(grace, signal.SIGTERM, signal.SIGINT)  # early, since process 1 ignores what it doesn't handle
    listener = listen(host, port)
    drop_dead_peers(listener)
    launch, *others = _plan_apart(settings)
    if others:
        labels = ", ".join(each.label for each in (launch, *others))
        raise StartupError(
            f"`baton worker` runs one worker, but --devices {settings.devices} makes several: {labels}. "
            f"Choose one, like --devices {launch.label}, or use `baton serve`."
        )
    os.environ.update(launch.environment)
    service = start(launch, listener, app)
    for line in service.handshake.deployment.describe(
        settings.served_name, launch.label, service.handshake.max_context
    ):
        log.info("%s", line)
    log.info("Worker ready on port %d", listener.getsockname()[1])
    threading.Thread(target=_exit_if_stuck, args=[service.engine, settings.step_timeout], daemon=True).start()
    service.engine.run()


def _exit_if_stuck(engine: StepLoop, timeout: float) -> NoReturn:
    """Docker and systemd restart a process that exits, but not one that is only unhealthy."""
    while (left := timeout - engine.step_seconds) > 0:
        time.sleep(min(left + 0.01, 60))
    log.error("A step has taken longer than --step-timeout (%g s), so this worker is exiting.", timeout)
    time.sleep(STUCK_NOTICE_SECONDS)
    os._exit(1)


def drop_dead_peers(listener: socket.socket, seconds: int = ABANDON_SECONDS) -> None:
    """A gateway that is cut off can't hang up, so the kernel must. Connections inherit these options."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    third = max(1, seconds // 3)
    options = {"TCP_KEEPIDLE": third, "TCP_KEEPINTVL": third, "TCP_KEEPCNT": 2, "TCP_USER_TIMEOUT": 1000 * seconds}
    for name, value in options.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _unreadable_weight(error: Exception, settings: ModelSettings) -> str | None:
    """A quantised or offloaded layer can be called, but its weight can't be used in any other way."""
    cause = f"{settings.model} computes with a layer's weight directly"
    if settings.quantize and "unimplemented operator" in str(error):
        return f"{cause}, so it can't be quantised. Leave out --quantize."
    if settings.device_map and "device meta" in str(error):
        return f"{cause}, so that layer can't be on disk. Give --device-map only cpu and GPUs."
    return None


def _plan_apart(settings: ModelSettings) -> list[Launch]:
    """In a child, since a process that has counted the GPUs can no longer be kept from seeing them."""
    command = [sys.executable, "-P", "-m", "workers", "plan"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin is not None and child.stdout is not None
        child.stdin.write(orjson.dumps({"models": [settings.model_dump(mode="json")]}) + b"\n")
        child.stdin.flush()  # it stays open: the child ends when it closes
        report = orjson.loads(child.stdout.readline() or b"{}")
    if "launches" not in report:
        crashed = f"Planning ended with exit code {child.returncode}. See the lines above, or run `baton doctor`."
        raise StartupError(report.get("error", crashed))
    return [Launch.model_validate(each) for each in report["launches"]]


def start(launch: Launch, listener: socket.socket, app: WorkerApp) -> Service:
    """Serve HTTP at once, and return when the model is loaded."""
    if launch.cores and sys.platform == "linux":
        os.sched_setaffinity(0, launch.cores)  # before torch starts its threads, which inherit it
    # Idle OpenMP threads spin for milliseconds by default. On cores shared with anything, steps then take seconds.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    threading.Thread(target=run_loop, args=[http_server(app).serve([listener])], name="http", daemon=True).start()

    gc.disable()  # collecting in the middle of these imports adds a third to their several seconds
    from workers.model import startup

    gc.freeze()
    gc.enable()
    try:
        app.service = startup.start(launch)
    except StartupError:
        raise
    except Exception as error:
        log.debug("Loading failed", exc_info=True)
        raise StartupError(
            _unreadable_weight(error, launch.settings)
            or remote_code.explain(error, launch.settings, launch.folder)
            or f"Could not load {launch.settings.model}: {type(error).__name__}: {error}\n"
            "Set BATON_LOG_LEVEL=debug to see where."
        ) from error
    trim_heap()
    gc.freeze()  # or each full collection would walk all of transformers, in the middle of a step
    return app.service
