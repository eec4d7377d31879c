"""A worker process: the engine on the main thread, and HTTP on another."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn

from workers.checkpoint import fingerprint, remote_code, spacy_files
from workers.common.child import Child, ChildExited, Parent
from workers.common.errors import StartupError
from workers.common.heap import trim_heap
from workers.common.logs import NO_USER_TEXT
from workers.common.settings import ModelSettings, check_stays_awake
from workers.common.transport import http_server, is_loopback, listen, run_loop
from workers.devices.usage import DeviceMonitor
from workers.engine.loop import StepLoop
from workers.engine.service import Service
from workers.protocol.launch import Launch, Plan, PlanRequest
from workers.protocol.messages import ABANDON_SECONDS
from workers.server.app import WorkerApp
from workers.server.followers import Followers, RankLaunch, join, report_usage

log = logging.getLogger("baton")

STUCK_NOTICE_SECONDS = 2  # a few health checks, in which gateways see `down` and why


def run_alone(settings: ModelSettings, host: str, port: int, secret: str | None, grace: float) -> NoReturn:
    """Run one worker with no supervisor: `baton worker`."""
    if not secret and not is_loopback(host):
        raise StartupError(f"A worker on {host} needs a secret. Set BATON_WORKER_SECRET here and on the gateway.")
    check_stays_awake(settings, "`baton worker`")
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
    app.run_engine()


def _exit_if_stuck(engine: StepLoop, timeout: float) -> NoReturn:
    """Exit once a step hangs. Docker and systemd restart a process that exits, but not one that is unhealthy."""
    while (left := timeout - engine.step_seconds) > 0:
        time.sleep(min(left + 0.01, 60))
    log.error("A step has taken longer than --step-timeout (%g s), so this worker is exiting.", timeout)
    time.sleep(STUCK_NOTICE_SECONDS)
    os._exit(1)


def drop_dead_peers(listener: socket.socket, seconds: int = ABANDON_SECONDS) -> None:
    """Have the kernel hang up for a gateway that is cut off. Connections inherit these options."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    third = max(1, seconds // 3)
    options = {"TCP_KEEPIDLE": third, "TCP_KEEPINTVL": third, "TCP_KEEPCNT": 2, "TCP_USER_TIMEOUT": 1000 * seconds}
    for name, value in options.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _unreadable_weight(error: Exception, settings: ModelSettings) -> str | None:
    """The advice for a model that reads a quantised or offloaded layer's weight, which can only be called."""
    cause = f"{settings.model} computes with a layer's weight directly"
    if settings.quantize and "unimplemented operator" in str(error):
        return f"{cause}, so it can't be quantised. Leave out --quantize."
    if settings.device_map and "device meta" in str(error):
        return f"{cause}, so that layer can't be on disk. Give --device-map only cpu and GPUs."
    return None


def _plan_apart(settings: ModelSettings) -> list[Launch]:
    """The plan, made in a child, since a process that has counted the GPUs can't be kept from seeing them."""
    with Child("workers", "plan") as child:
        try:
            return Plan.model_validate(child.ask(PlanRequest(models=[settings]).model_dump_json().encode())).launches
        except ChildExited as exited:
            message = f"Planning ended with {exited}. See the lines above, or run `baton doctor`."
            raise StartupError(message) from None


def start(launch: Launch, listener: socket.socket, app: WorkerApp) -> Service:
    """Serve HTTP at once, and return when the model is loaded."""
    if launch.cores and sys.platform == "linux":
        os.sched_setaffinity(0, launch.cores)  # before torch starts its threads, which inherit it
    limit_spinning()
    threading.Thread(target=run_loop, args=[http_server(app).serve([listener])], name="http", daemon=True).start()
    followers = Followers(launch) if launch.settings.split == "tensor" else None  # first, so that all import at once
    with _loading(launch):
        fingerprint.begin_hashing(launch)
        if spacy_files.is_pipeline(launch.folder):
            from workers.model import spacy_pipeline

            _end_imports()
            service = spacy_pipeline.start(launch)
        else:
            from workers.model import startup

            _end_imports()
            service = startup.start(launch, followers.ranks if followers else None)
    if followers:
        service, followers.serving = replace(service, usage=partial(followers.usage, service.usage)), True
    app.service = service
    _end_loading()
    return service


def limit_spinning() -> None:
    """Call it before torch is imported."""
    # Idle OpenMP threads spin for milliseconds by default. On cores shared with anything, steps then take seconds.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def run_rank(order: RankLaunch, parent: Parent) -> NoReturn:
    """Run one of the processes that a worker with --split tensor starts."""
    ranks = join(order)
    with _loading(order.launch):
        from workers.model import startup

        _end_imports()
        follow = startup.start_follower(order.launch, ranks)
    _end_loading()
    report_usage(parent, DeviceMonitor(order.launch, order.rank))
    follow()


@contextmanager
def _loading(launch: Launch) -> Iterator[None]:
    """Whatever goes wrong in the block becomes advice. Its imports must be followed by `_end_imports`."""
    gc.disable()  # collecting in the middle of these imports adds a third to their several seconds
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        log.debug("Loading failed", exc_info=True, extra=NO_USER_TEXT)
        raise StartupError(
            _unreadable_weight(error, launch.settings)
            or remote_code.explain(error, launch.settings, launch.folder)
            or f"Could not load {launch.settings.model}: {type(error).__name__}: {error}\n"
            "Set BATON_LOG_LEVEL=debug to see where."
        ) from error


def _end_imports() -> None:
    gc.freeze()
    gc.enable()


def _end_loading() -> None:
    trim_heap()
    gc.freeze()  # or each full collection would walk all of transformers, in the middle of a step
