"""The gateway process: its HTTP server, its signals, and the jobs that keep its fleet going."""

import asyncio
import contextlib
import json
import logging
import shlex
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import uvicorn

from gateway.app import App
from gateway.config import ServerSettings
from gateway.fleet.fleet import Fleet
from gateway.reload import Reloader, Staff
from gateway.services import Services
from gateway.shutdown import Shutdown
from gateway.tasks import race
from workers.protocol.errors import StartupError
from workers.protocol.heap import return_large_blocks
from workers.protocol.settings import Task
from workers.protocol.transport import http_server, listen, run_loop

log = logging.getLogger("baton")

T = TypeVar("T")

LAST_WORDS_SECONDS = 2  # for the errors of requests that outlasted the grace time to reach their clients

# A first request for each task.
EXAMPLES: dict[Task, tuple[str, dict[str, Any]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "stream": True}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "rerank": ("/v1/rerank", {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}),
    "classify": ("/classify", {"input": "What a fine day!"}),
    "tag": ("/classify", {"input": "Ada Lovelace lived in London."}),
}


def run(read: Callable[[], tuple[ServerSettings, T]], hire: Callable[[T, Services], Staff[T]]) -> int:
    """Serve until a signal, and return the exit code. `read` gives the config, now and at each reload."""
    return_large_blocks()
    settings, wanted = read()
    services = Services(settings)
    staff = hire(wanted, services)
    services.reload = reloader = Reloader(services, read, staff)
    return run_loop(_serve(services, listen(settings.host, settings.port), staff, reloader))


async def _serve(services: Services, listener: socket.socket, staff: Staff[T], reloader: Reloader[T]) -> int:
    shutdown = Shutdown(services, App(services))
    server = http_server(shutdown, grace=LAST_WORDS_SECONDS)
    server.capture_signals = contextlib.nullcontext  # type: ignore[assignment]  # it would stop listening at once
    for number in (signal.SIGTERM, signal.SIGINT):
        _on_signal(number, partial(shutdown.on_signal, number))
    if hasattr(signal, "SIGHUP"):
        _on_signal(signal.SIGHUP, reloader.begin)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(services.settings.host, services.settings.host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    log.info("Listening on %s", url)
    await race(
        server.serve([listener]),
        _keep_staffed(staff, services.fleet),
        _announce(services.fleet, url, services.settings),
        _wind_down(server, shutdown, reloader),
        shutdown.hurried(),
    )
    return shutdown.exit_code


def _on_signal(number: int, handler: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()
    try:
        loop.add_signal_handler(number, handler)
    except NotImplementedError:  # Windows
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(handler))


async def _keep_staffed(staff: Staff[T], fleet: Fleet) -> None:
    try:
        await staff.run()
    except StartupError:
        if not fleet.stopping:  # while stopping, it only means that a loading worker had the same signal
            raise
        await asyncio.Event().wait()


async def _wind_down(server: uvicorn.Server, shutdown: Shutdown, reloader: Reloader[T]) -> None:
    await shutdown.finish()
    await reloader.abandon()  # not sooner, since requests may be waiting for the worker that it loads
    server.should_exit = True
    await asyncio.Event().wait()


async def _announce(fleet: Fleet, url: str, settings: ServerSettings) -> None:
    while not fleet.ready:
        await fleet.changed()
    name = next(worker.names[0] for worker in fleet.workers if worker.serving)
    path, example = EXAMPLES[fleet.model(name).handshake.task]
    body = {"model": name, **example}
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_keys else ""
    curl = f"curl -N {url}{path}{key} -d {shlex.quote(json.dumps(body))}"
    print(f"\nBaton is ready at {url}/v1, with a console at {url}/. Try:\n\n  {curl}\n", flush=True)
    await asyncio.Event().wait()
