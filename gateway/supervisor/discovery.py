"""Workers that something else runs, from a list of URLs or from DNS."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn
from urllib.parse import urlsplit

from gateway.fleet.client import WorkerClient
from gateway.fleet.health import HealthMonitor
from gateway.fleet.worker import Worker
from gateway.supervisor.source import poll_until, report_progress
from workers.common.errors import StartupError

log = logging.getLogger("baton")

DNS = "dns+"
LOOKUP_INTERVAL = 2.0
LOOKUP_TIMEOUT = 10.0
RETRY_INTERVAL = 10.0
NO_RECORDS = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))


def parse_source(text: str) -> str:
    """A checked URL: a worker's, or with `dns+` a name that stands for one worker at each of its addresses."""
    try:
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        if "@" in url.netloc:
            raise StartupError("A worker's URL takes no password. Set BATON_WORKER_SECRET.")
        if url.scheme == "dns+https":
            raise StartupError(f"{text!r}: a certificate can't be checked against a bare address. Use dns+http.")
        if url.scheme in ("http", "https", "dns+http") and url.hostname and url.port != 0 and not url.path.strip("/"):
            url.hostname.encode("idna")  # or every look-up would fail
            return f"{url.scheme}://{url.netloc}"
    except ValueError:
        pass
    raise StartupError(f"{text!r} is not a worker's URL. Write one like http://127.0.0.1:8001 or dns+http://name:8001.")


async def resolve(source: str) -> list[str]:
    """A URL for each address. Raises OSError if the look-up fails, which is not the same as finding none."""
    url = urlsplit(source)
    port = url.port or 80
    try:
        async with asyncio.timeout(LOOKUP_TIMEOUT):
            found = await asyncio.get_running_loop().getaddrinfo(url.hostname, port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in NO_RECORDS:
            return []
        raise
    # A host with addresses of both families is still one worker.
    hosts = {str(address[0]) for family, *_, address in found if family == socket.AF_INET}
    return [f"http://{host}:{port}" for host in sorted(hosts or {f"[{address[0]}]" for *_, address in found})]


class Discovery:
    """The source of workers for `baton gateway`."""

    def __init__(self, sources: list[str], secret: str | None, monitor: HealthMonitor) -> None:
        self._urls = {source: [] if source.startswith(DNS) else [source] for source in sources}
        self._secret = secret
        self._monitor = monitor
        self._fleet = monitor.fleet
        self._workers: dict[str, Worker] = {}  # by URL
        self._tasks = asyncio.TaskGroup()  # one for each worker
        self._trouble: dict[str, str] = {}  # what was last logged about each name

    async def run(self) -> NoReturn:
        async with self._tasks:
            while True:
                await self._look_up()
                await asyncio.sleep(LOOKUP_INTERVAL)

    @asynccontextmanager
    async def changing(self, sources: list[str], swap_timeout: float) -> AsyncIterator[None]:
        """Move to `sources`. Workers are dropped only once those that come in their place are ready."""
        before = list(self._urls)
        added = [source for source in sources if source not in before]
        self._urls |= {source: [] if source.startswith(DNS) else [source] for source in added}
        try:
            await self._look_up(added)
            if set(before) - set(sources):
                for source in added:
                    await self._wait_for(source, swap_timeout)
            yield
        except StartupError:
            await self._keep_only(before)
            raise
        await self._keep_only(sources)

    async def _wait_for(self, source: str, swap_timeout: float) -> None:
        report_progress(f"Waiting for {source}")
        waited = 0.0  # counted, so that the gateway's own delays are left out
        while not any(worker.serving for worker in self._of(source)):
            loading = any(worker.state == "loading" for worker in self._of(source))
            if waited > (swap_timeout if loading else self._monitor.timeout):
                reasons = [worker.reason or f"it is {worker.phase}" for worker in self._of(source)]
                raise StartupError(f"{source} is not ready: {(reasons or ['it has no addresses'])[0].rstrip('.')}.")
            await asyncio.sleep(0.1)
            waited += 0.1

    def _of(self, source: str) -> list[Worker]:
        return [self._workers[url] for url in self._urls[source] if url in self._workers]

    async def _keep_only(self, sources: list[str]) -> None:
        self._urls = {source: self._urls[source] for source in sources}
        staying = [worker for worker in self._workers.values() if not worker.retired]
        self._match()
        dropped = [worker for worker in staying if worker.retired]
        for worker in dropped:
            worker.drop()
        self._fleet.notify()
        await poll_until(lambda: not any(worker.retired and worker in self._fleet.workers for worker in dropped))

    async def _look_up(self, sources: list[str] | None = None) -> None:
        async def one(source: str) -> None:
            try:
                urls = await resolve(source)
            except OSError as error:
                trouble = f"could not be looked up ({str(error) or 'no answer'}), so its workers stay as they were"
            else:
                trouble = "" if urls else "has no addresses"
                if source in self._urls:
                    self._urls[source] = urls
                    self._match()
            if trouble and trouble != self._trouble.get(source):
                log.warning("%s %s", source, trouble)
            self._trouble[source] = trouble

        self._match()
        names = [source for source in (self._urls if sources is None else sources) if source.startswith(DNS)]
        async with asyncio.TaskGroup() as group:
            for name in names:
                group.create_task(one(name))

    def _match(self) -> None:
        wanted = dict.fromkeys(url for urls in self._urls.values() for url in urls)
        for url, worker in self._workers.items():
            if url in wanted and worker.retired:
                worker.reinstate()
            elif url not in wanted and not worker.retired:
                report_progress(f"{worker.id} is leaving")
                worker.retire()
        for url in [url for url in wanted if url not in self._workers]:
            worker = self._workers[url] = Worker(url.partition("://")[2])  # so every gateway calls it the same
            self._fleet.workers.append(worker)
            report_progress(f"{worker.id} has joined")
            self._tasks.create_task(self._use(url, worker))
        self._fleet.notify()

    async def _use(self, url: str, worker: Worker) -> None:
        client = WorkerClient(url, self._secret)
        try:
            async with asyncio.TaskGroup() as group:
                watching = group.create_task(self._watch(worker, client))
                await self._leave(url, worker)
                watching.cancel()
        finally:
            self._monitor.forget_tokenizers()
            client.close()

    async def _watch(self, worker: Worker, client: WorkerClient) -> NoReturn:
        """Watch it even after a bug, since a worker that nothing watches could neither come back nor leave."""
        while True:
            try:
                await self._monitor.watch(worker, client)
            except Exception as error:
                log.exception("%s could not be used", worker.id)
                worker.mark_down(f"the gateway failed on it with {type(error).__name__}; see the gateway's log")
            await asyncio.sleep(RETRY_INTERVAL)

    async def _leave(self, url: str, worker: Worker) -> None:
        """Remove it once it may go. A model's last one stays a while, so that requests wait and get no 404."""

        def may_go() -> bool:
            others = {
                name for each in self._fleet.workers if each.handshake and each.serving for name in each.all_names
            }
            awaited = worker.listed and worker.handshake and not others >= set(worker.all_names)
            return not self._fleet.needs(worker) and not (
                awaited and time.monotonic() - left < self._fleet.failover_timeout
            )

        left = time.monotonic()
        while not (worker.retired and may_go()):
            if not worker.retired:
                left = time.monotonic()
            await asyncio.sleep(0.2)
        del self._workers[url]
        self._fleet.workers.remove(worker)
        log.info("%s has left", worker.id)
