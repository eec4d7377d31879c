"""Applies a changed config: all of it, or none. Only the removal of a key never waits, and is never undone."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gateway.access.admission import Admission
from gateway.access.keys import Keys
from gateway.config import SECRETS, ServerSettings
from gateway.errors import ApiError
from gateway.fleet.fleet import Fleet
from gateway.fleet.health import HealthMonitor
from gateway.supervisor.source import WorkerSource, report_progress
from workers.common.errors import StartupError
from workers.common.logs import set_log_format

log = logging.getLogger("baton")

T = TypeVar("T")

FIXED = ("host", "port", "database", "responses_in_memory")


class LiveConfig:
    """The server's settings as they are now, and the parts that must hear when they change."""

    def __init__(self, settings: ServerSettings, keys: Keys, admission: Admission, monitor: HealthMonitor) -> None:
        self.fleet = monitor.fleet
        self.keys = keys
        self._admission = admission
        self._monitor = monitor
        self.apply(settings)

    def apply(self, settings: ServerSettings) -> None:
        self.keys.update(settings)  # first, since it may refuse them
        set_log_format(settings.log_format)
        if self.keys.keyless and not self.keys.loopback:
            log.warning("There is no API key, so anyone who can reach %s can use this server.", settings.host)
        self.settings = settings
        self._admission.max_queue = settings.max_queue
        self._admission.ledger.timeout = settings.database_timeout
        self.fleet.failover_timeout, self._monitor.timeout = settings.failover_timeout, settings.worker_timeout


class Reloader(Generic[T]):
    """The reloads of one server, which take turns. `read` gives the settings, and what `source` is to run."""

    def __init__(
        self, config: LiveConfig, read: Callable[[], tuple[ServerSettings, T]], source: WorkerSource[T]
    ) -> None:
        self._config = config
        self._read = read
        self._source = source
        self._turn = asyncio.Lock()
        self._reading = asyncio.Lock()
        self._latest = config.settings  # of the last valid file, which a reload that still waits may have read
        self._tasks: set[asyncio.Task[dict[str, Any]]] = set()

    async def reload(self) -> dict[str, Any]:
        """Reload, and return what changed. The reload goes on if its caller leaves."""
        await asyncio.wait([task := self.begin()])
        if task.cancelled():
            raise _stopping()
        return task.result()

    def begin(self) -> asyncio.Task[dict[str, Any]]:
        self._tasks.add(task := asyncio.create_task(self._reload()))
        task.add_done_callback(self._ended)
        return task

    async def abandon(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _ended(self, task: asyncio.Task[dict[str, Any]]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("The reload failed. %s", error, exc_info=None if isinstance(error, ApiError) else error)

    async def _reload(self) -> dict[str, Any]:
        if self._config.fleet.stopping:
            raise _stopping()
        revoked: list[str] = []
        try:
            if self._turn.locked():
                await self._read_and_revoke(revoked)  # since the other may hang
                report_progress("Waiting for another reload to end")
            async with self._turn:
                outcome = await self._apply(*await self._read_and_revoke(revoked)) | {"revoked": revoked}
        except StartupError as error:
            but = f", but for the keys that were revoked: {', '.join(revoked)}" if revoked else ""
            raise ApiError(f"{error}\nThe old config stays{but}.", status=409, code="reload_failed") from None
        log.info("%s", summary(outcome))
        return outcome

    async def _read_and_revoke(self, revoked: list[str]) -> tuple[ServerSettings, T]:
        async with self._reading:
            new, wanted = await asyncio.to_thread(self._read)
        self._check(self._config.settings, new)
        self._latest = new
        if names := self._config.keys.revoke(new):
            revoked += names
            report_progress(f"Revoked the keys: {', '.join(names)}")
        return new, wanted

    async def _apply(self, new: ServerSettings, wanted: T) -> dict[str, Any]:
        fleet = self._config.fleet
        old, before, contexts = self._config.settings, list(fleet.workers), _contexts(fleet)
        adapters = _adapters(fleet)
        async with self._source.changing(wanted, new.swap_timeout):
            self._config.apply(new)
            self._config.keys.revoke(self._latest)
        changed = sorted({name for name, _ in adapters ^ _adapters(fleet)})
        return ({"adapters": changed} if changed else {}) | {
            "settings": [name for name, value in new if value != getattr(old, name)],
            "started": [worker.id for worker in fleet.workers if worker not in before],
            "stopped": [worker.id for worker in before if worker not in fleet.workers],
            "models": fleet.names,
            "shrunk": [
                {"model": name, "before": contexts[name], "max_context": context}
                for name, context in _contexts(fleet).items()
                if context < contexts.get(name, 0)
            ],
        }

    def _check(self, old: ServerSettings, new: ServerSettings) -> None:
        """Refuse the server's settings before any worker is touched."""
        for name in FIXED:
            if getattr(new, name) != getattr(old, name):
                value = "" if name in SECRETS else f" to {getattr(old, name)!r}"
                raise StartupError(f"`{name}` can't change while the server runs. Set it back{value}, or restart.")
        Keys().update(new)


def _contexts(fleet: Fleet) -> dict[str, int]:
    """The context that each model's requests can count on, which is its shortest worker's."""
    contexts: dict[str, int] = {}
    for worker in fleet.workers:
        if worker.listed and worker.handshake:
            contexts[worker.names[0]] = min(worker.max_context, contexts.get(worker.names[0], worker.max_context))
    return contexts


def _adapters(fleet: Fleet) -> set[tuple[str, str]]:
    return {pair for worker in fleet.workers if worker.listed for pair in worker.adapters.items()}


def summary(outcome: dict[str, Any]) -> str:
    words = {"settings": "Changed", "revoked": "Revoked", "started": "Started", "stopped": "Stopped"}
    words["adapters"] = "Adapters added, replaced or dropped"
    parts = [f"{word}: {', '.join(outcome[key])}." for key, word in words.items() if outcome.get(key)]
    for each in outcome.get("shrunk", ()):
        parts.append(f"The context of {each['model']} shrank from {each['before']} to {each['max_context']} tokens.")
    return " ".join(["Reloaded.", *(parts or ["Nothing has changed."])])


def _stopping() -> ApiError:
    return ApiError("The server is stopping, so the reload was dropped.", status=503, code="shutting_down")
