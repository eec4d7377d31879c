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
from pathlib import Path
from typing import Any, TypeVar

import uvicorn

from gateway.config import ServerSettings
from gateway.errors import first_error
from gateway.fleet.fleet import Fleet
from gateway.requests.services import Services
from gateway.server.app import App
from gateway.server.shutdown import Shutdown
from gateway.supervisor.reload import Reloader
from gateway.supervisor.source import WorkerSource
from workers.common.errors import StartupError
from workers.common.heap import return_large_blocks
from workers.common.settings import Task
from workers.common.transport import http_server, listen, run_loop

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


def run(
    read: Callable[[], tuple[ServerSettings, T]],
    make_source: Callable[[T, Services], WorkerSource[T]],
    usage_file: Path | None = None,
) -> int:
    """Serve until a signal, and return the exit code. `read` gives the config, now and at each reload."""
    return_large_blocks()
    settings, wanted = read()
    services = Services(settings, usage_file)
    source = make_source(wanted, services)
    services.reloader = reloader = Reloader(services.config, read, source)
    return run_loop(_serve(services, listen(settings.host, settings.port), source, reloader))


async def _serve(services: Services, listener: socket.socket, source: WorkerSource[T], reloader: Reloader[T]) -> int:
    app, settings = App(services), services.config.settings
    shutdown = Shutdown(services, app)
    server = http_server(app, grace=LAST_WORDS_SECONDS)
    server.capture_signals = contextlib.nullcontext  # type: ignore[assignment]  # it would stop listening at once
    for number in (signal.SIGTERM, signal.SIGINT):
        _on_signal(number, partial(shutdown.on_signal, number))
    if hasattr(signal, "SIGHUP"):
        _on_signal(signal.SIGHUP, reloader.begin)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    log.info("Listening on %s", url)
    with first_error():
        async with asyncio.TaskGroup() as group:
            jobs = [group.create_task(_run_source(source, services.fleet))]
            await services.records.open()  # while the workers start
            ends = [group.create_task(server.serve([listener])), group.create_task(shutdown.hurried.wait())]
            jobs += [
                group.create_task(services.records.run()),
                group.create_task(_announce(services.fleet, url, settings)),
                group.create_task(_wind_down(server, shutdown, reloader)),
            ]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            await reloader.abandon()  # before its source of workers goes
            for task in ends + jobs:
                task.cancel()
    return shutdown.exit_code


def _on_signal(number: int, handler: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()
    try:
        loop.add_signal_handler(number, handler)
    except NotImplementedError:  # Windows
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(handler))


async def _run_source(source: WorkerSource[T], fleet: Fleet) -> None:
    try:
        await source.run()
    except StartupError:
        if not fleet.stopping:  # while stopping, it only means that a loading worker had the same signal
            raise


async def _wind_down(server: uvicorn.Server, shutdown: Shutdown, reloader: Reloader[T]) -> None:
    await shutdown.finish()
    await reloader.abandon()  # not sooner, since requests may be waiting for the worker that it loads
    server.should_exit = True


async def _announce(fleet: Fleet, url: str, settings: ServerSettings) -> None:
    while not fleet.ready:
        await fleet.changed()
    name = next(worker.names[0] for worker in fleet.workers if worker.on_call)
    path, example = EXAMPLES[fleet.model(name).handshake.task]
    body = {"model": name, **example}
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_keys else ""
    curl = f"curl -N {url}{path}{key} -d {shlex.quote(json.dumps(body))}"
    print(f"\nBaton is ready at {url}/v1, with a console at {url}/. Try:\n\n  {curl}\n", flush=True)
