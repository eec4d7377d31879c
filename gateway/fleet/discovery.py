"""Workers that something else runs, from a list of URLs or from DNS."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from typing import NoReturn
from urllib.parse import urlsplit

from gateway.fleet.client import WorkerClient
from gateway.fleet.health import Monitor
from gateway.fleet.progress import say
from gateway.fleet.worker import Worker
from gateway.tasks import cancel, race, until
from workers.protocol.errors import StartupError

log = logging.getLogger("baton")

DNS = "dns+"
LOOKUP_INTERVAL = 2.0
LOOKUP_TIMEOUT = 10.0
RETRY_INTERVAL = 10.0
NO_RECORDS = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))


def parse_source(text: str) -> str:
    """A worker's URL, or with `dns+` a name that stands for one worker at each of its addresses."""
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
    def __init__(self, sources: list[str], secret: str | None, monitor: Monitor) -> None:
        self._urls = {source: [] if source.startswith(DNS) else [source] for source in sources}
        self._secret = secret
        self._monitor = monitor
        self._fleet = monitor.fleet
        self._workers: dict[str, Worker] = {}  # by URL
        self._tasks: set[asyncio.Task[None]] = set()
        self._trouble: dict[str, str] = {}  # what was last logged about each name

    async def run(self) -> NoReturn:
        try:
            while True:
                await self._look_up()
                await asyncio.sleep(LOOKUP_INTERVAL)
        finally:
            await cancel(*self._tasks)

    async def change(self, sources: list[str], patience: float, commit: Callable[[], None]) -> None:
        """Workers are dropped only once those that come in their place are ready."""
        before = list(self._urls)
        added = [source for source in sources if source not in before]
        self._urls |= {source: [] if source.startswith(DNS) else [source] for source in added}
        try:
            await self._look_up(added)
            if set(before) - set(sources):
                for source in added:
                    await self._wait_for(source, patience)
            commit()
        except StartupError:
            await self._keep_only(before)
            raise
        await self._keep_only(sources)

    async def _wait_for(self, source: str, patience: float) -> None:
        say(f"Waiting for {source}")
        began = time.monotonic()
        while not any(worker.serving for worker in self._of(source)):
            loading = any(worker.state == "loading" for worker in self._of(source))
            if time.monotonic() - began > (patience if loading else self._monitor.timeout):
                reasons = [worker.reason or f"it is {worker.phase}" for worker in self._of(source)]
                raise StartupError(f"{source} is not ready: {(reasons or ['it has no addresses'])[0].rstrip('.')}.")
            await asyncio.sleep(0.1)

    def _of(self, source: str) -> list[Worker]:
        return [self._workers[url] for url in self._urls[source] if url in self._workers]

    async def _keep_only(self, sources: list[str]) -> None:
        self._urls = {source: self._urls[source] for source in sources}
        staying = [worker for worker in self._workers.values() if not worker.retired]
        self._match()
        dropped = [worker for worker in staying if worker.retired]
        for worker in dropped:
            worker.listed = False
        self._fleet.notify()
        await until(lambda: not any(worker.retired and worker in self._fleet.workers for worker in dropped))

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
        await asyncio.gather(*map(one, names))

    def _match(self) -> None:
        wanted = dict.fromkeys(url for urls in self._urls.values() for url in urls)
        for url, worker in self._workers.items():
            if url in wanted:
                worker.listed, worker.retired = True, False
            elif not worker.retired:
                say(f"{worker.id} is leaving")
                worker.retired = True
        for url in [url for url in wanted if url not in self._workers]:
            worker = self._workers[url] = Worker(url.partition("://")[2])  # so every gateway calls it the same
            self._fleet.workers.append(worker)
            say(f"{worker.id} has joined")
            self._tasks.add(task := asyncio.create_task(self._use(url, worker)))
            task.add_done_callback(self._tasks.discard)
        self._fleet.notify()

    async def _use(self, url: str, worker: Worker) -> None:
        client = WorkerClient(url, self._secret)
        try:
            await race(self._watch(worker, client), self._leave(url, worker))
        finally:
            self._monitor.forget_tokenizers()
            await client.close()

    async def _watch(self, worker: Worker, client: WorkerClient) -> NoReturn:
        """No supervisor starts it again, and a worker that nothing watches could neither come back nor leave."""
        while True:
            try:
                await self._monitor.watch(worker, client)
            except Exception as error:
                log.exception("%s could not be used", worker.id)
                worker.mark_down(f"the gateway failed on it with {type(error).__name__}; see the gateway's log")
            await asyncio.sleep(RETRY_INTERVAL)

    async def _leave(self, url: str, worker: Worker) -> None:
        """A model's last worker stays listed for a while, so that requests wait for the next rather than get a 404."""

        def may_go() -> bool:
            others = {name for each in self._fleet.workers if each.handshake and each.serving for name in each.names}
            awaited = worker.listed and worker.handshake and not others >= set(worker.names)
            return not self._fleet.needs(worker) and not (awaited and time.monotonic() - left < self._fleet.patience)

        left = time.monotonic()
        while not (worker.retired and may_go()):
            if not worker.retired:
                left = time.monotonic()
            await asyncio.sleep(0.2)
        del self._workers[url]
        self._fleet.workers.remove(worker)
        log.info("%s has left", worker.id)
