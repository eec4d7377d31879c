"""Applies a changed config: all of it, or none."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from gateway.auth import Keys
from gateway.config import ServerSettings
from gateway.errors import ApiError
from gateway.fleet.progress import say
from gateway.services import Services
from gateway.tasks import cancel
from workers.protocol.errors import StartupError

log = logging.getLogger("baton")

T = TypeVar("T", contravariant=True)

FIXED = ("host", "port")


class Staff(Protocol[T]):
    """Whoever puts workers in the fleet: the supervisor of local ones, or the discovery of others."""

    async def run(self) -> NoReturn: ...

    async def change(self, wanted: T, patience: float, commit: Callable[[], None], /) -> None:
        """Call `commit` at the moment when nothing can fail any more. Or raise StartupError, with nothing changed."""


class Reloader(Generic[T]):
    def __init__(self, services: Services, read: Callable[[], tuple[ServerSettings, T]], staff: Staff[T]) -> None:
        self._services = services
        self._read = read
        self._staff = staff
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[dict[str, Any]]] = set()

    async def __call__(self) -> dict[str, Any]:
        """A reload goes on if its caller leaves."""
        await asyncio.wait([task := self.begin()])
        if task.cancelled():
            raise _stopping()
        return task.result()

    def begin(self) -> asyncio.Task[dict[str, Any]]:
        self._tasks.add(task := asyncio.create_task(self._reload()))
        task.add_done_callback(self._ended)
        return task

    async def abandon(self) -> None:
        await cancel(*self._tasks)

    def _ended(self, task: asyncio.Task[dict[str, Any]]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("The reload failed. %s", error, exc_info=None if isinstance(error, ApiError) else error)

    async def _reload(self) -> dict[str, Any]:
        if self._services.fleet.stopping:
            raise _stopping()
        if self._turn.locked():
            say("Waiting for another reload to end")
        async with self._turn:
            services, fleet = self._services, self._services.fleet
            old, before = services.settings, list(fleet.workers)
            try:
                new, wanted = await asyncio.to_thread(self._read)
                self._check(old, new)
                await self._staff.change(wanted, new.swap_timeout, lambda: services.apply(new))
            except StartupError as error:
                raise ApiError(f"{error}\nThe old config stays.", status=409, code="reload_failed") from None
            outcome = {
                "settings": [name for name, value in new if value != getattr(old, name)],
                "started": [worker.id for worker in fleet.workers if worker not in before],
                "stopped": [worker.id for worker in before if worker not in fleet.workers],
            }
            log.info("%s", summary(outcome))
            return outcome | {"models": fleet.names}

    def _check(self, old: ServerSettings, new: ServerSettings) -> None:
        """Refuse the server's settings before any worker is touched."""
        for name in FIXED:
            if getattr(new, name) != getattr(old, name):
                raise StartupError(
                    f"`{name}` can't change while the server runs. Set it back to {getattr(old, name)!r}, or restart."
                )
        Keys().update(new)


def summary(outcome: dict[str, Any]) -> str:
    words = {"settings": "Changed", "started": "Started", "stopped": "Stopped"}
    parts = [f"{word}: {', '.join(outcome[key])}." for key, word in words.items() if outcome[key]]
    return " ".join(["Reloaded.", *(parts or ["Nothing has changed."])])


def _stopping() -> ApiError:
    return ApiError("The server is stopping, so the reload was dropped.", status=503, code="shutting_down")
