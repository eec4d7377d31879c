"""Runs a job on one worker after another, until it is done or has shown that it kills them.

When a worker dies, every job on it is lost, and any of them may be the cause. A job that is lost twice without
making progress becomes a suspect. Suspects run one at a time, and one that is lost again is failed.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import BaseModel

from gateway.errors import ApiError
from gateway.fleet.client import Drained, Unreached, WorkerClient, WorkerLost
from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Worker
from workers.protocol.messages import InferRequest

T = TypeVar("T")

SUSPECT_AFTER = 2
MAX_UNREACHED = 100  # only so that a worker that passes health checks and refuses all else can't hold a job for ever


def least_loaded(workers: list[Worker]) -> Worker:
    return min(workers, key=lambda worker: worker.load)


class Attempts:
    def __init__(self, fleet: Fleet, fingerprint: str, name: str | None, tokens: int = 0) -> None:
        """`tokens` is the context that the job needs."""
        self.alone = False  # the attempt under way is a suspect's
        self._fleet = fleet
        self._needs = fingerprint, name, tokens
        self._lost = self._unreached = 0
        self._progress = False

    async def run(
        self,
        job: Callable[[Worker, WorkerClient], Awaitable[T]],
        choose: Callable[[list[Worker]], Worker] = least_loaded,
        on_loss: Callable[[Worker, WorkerLost], None] = lambda worker, error: None,
    ) -> T:
        while True:
            ready = await self._fleet.available(*self._needs)
            if self._lost >= SUSPECT_AFTER:
                await self._fleet.quarantine.acquire()
                self.alone = True
            try:
                # A suspect must not wait for a worker while the others wait for it.
                if ready := [each for each in ready if each.can_run(*self._needs)]:
                    worker, self._progress = choose(ready), False
                    async with worker.lease() as client:
                        return await job(worker, client)
            except WorkerLost as error:
                self._count(error)
                on_loss(worker, error)
            finally:
                self._leave_quarantine()

    def made_progress(self) -> None:
        self._progress, self._lost, self._unreached = True, 0, 0
        self._leave_quarantine()

    def _leave_quarantine(self) -> None:
        if self.alone:
            self.alone = False
            self._fleet.quarantine.release()

    def _count(self, error: WorkerLost) -> None:
        if isinstance(error, Unreached):
            self._unreached += 1
        elif not self._progress and not isinstance(error, Drained):
            self._lost += 1
        if self._lost > SUSPECT_AFTER:
            message = f"{self._lost} workers in a row were lost while running this request. See the server's log."
            raise ApiError(message, status=500, code="worker_lost") from error
        if self._unreached >= MAX_UNREACHED:
            raise ApiError("No worker would take this request. See /status.", status=503, code="no_worker") from error


async def call(fleet: Fleet, fingerprint: str, name: str | None, path: str, body: BaseModel) -> Any:
    """A request with a plain reply."""
    tokens = max(len(each.ids) for each in body.inputs) if isinstance(body, InferRequest) else 0
    return await Attempts(fleet, fingerprint, name, tokens).run(lambda worker, client: client.call(path, body))
