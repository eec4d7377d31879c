"""The gateway process: its HTTP server, and the jobs that keep its fleet going."""

import asyncio
import json
import logging
import shlex
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import Any

import uvicorn

from gateway.app import create_app
from gateway.config import ServerSettings
from gateway.fleet.client import WorkerClient
from gateway.fleet.fleet import Fleet
from gateway.fleet.health import Monitor
from gateway.fleet.worker import Worker
from gateway.services import Services
from gateway.tasks import race
from workers.protocol.heap import return_large_blocks
from workers.protocol.settings import Task
from workers.protocol.transport import GRACE_SECONDS, http_server, is_loopback, listen, run_loop

log = logging.getLogger("baton")

Staff = Callable[[Monitor], Coroutine[Any, Any, None]]  # adds workers to the fleet, and runs until cancelled

# A first request for each task.
EXAMPLES: dict[Task, tuple[str, dict[str, Any]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "stream": True}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "rerank": ("/v1/rerank", {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}),
    "classify": ("/classify", {"input": "What a fine day!"}),
    "tag": ("/classify", {"input": "Ada Lovelace lived in London."}),
}


def run(settings: ServerSettings, staff: Staff) -> None:
    return_large_blocks()
    listener = listen(settings.host, settings.port)
    if not settings.api_key and not is_loopback(settings.host):
        log.warning("Anyone who can reach %s can use this server. Set --api-key.", settings.host)
    run_loop(_serve(settings, listener, staff))


async def attach(urls: list[str], secret: str | None, monitor: Monitor) -> None:
    """Use workers that something else runs."""
    workers = {url: Worker(url.partition("://")[2]) for url in urls}
    monitor.fleet.workers += workers.values()
    await race(*(monitor.watch(worker, WorkerClient(url, secret)) for url, worker in workers.items()))


async def _serve(settings: ServerSettings, listener: socket.socket, staff: Staff) -> None:
    services = Services(settings)
    fleet, monitor = services.fleet, services.monitor
    server = http_server(create_app(services))
    # uvicorn raises the signal again once it has stopped. By default that would end us before we end the workers.
    signal.signal(signal.SIGTERM, server.handle_exit)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    log.info("Listening on %s", url)
    await race(server.serve([listener]), staff(monitor), _announce(fleet, url, settings), _wind_down(server, fleet))


async def _wind_down(server: uvicorn.Server, fleet: Fleet) -> None:
    """Fail what outlasts the grace time in OpenAI's form, before uvicorn cuts it off."""
    while not server.should_exit:  # noqa: ASYNC110  uvicorn has only this flag
        await asyncio.sleep(0.2)
    await asyncio.sleep(GRACE_SECONDS)
    fleet.close()
    await asyncio.Event().wait()


async def _announce(fleet: Fleet, url: str, settings: ServerSettings) -> None:
    while not fleet.ready:
        await fleet.changed()
    path, example = EXAMPLES[fleet.model(fleet.names[0]).handshake.task]
    body = {"model": fleet.names[0], **example}
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_key else ""
    curl = f"curl -N {url}{path}{key} -d {shlex.quote(json.dumps(body))}"
    print(f"\nBaton is ready at {url}/v1. Try:\n\n  {curl}\n", flush=True)
    await asyncio.Event().wait()
