"""Decides whether a job that has lost its worker may try another, and where.

When a worker dies, every job on it is lost, and any of them may be the cause. A job that is lost twice without
making progress becomes a suspect. Suspects run one at a time, and one that is lost again is failed.
"""

from typing import Any, Self, TypeVar

from pydantic import BaseModel

from gateway.errors import ApiError
from gateway.fleet.client import Drained, Unreachable, WorkerLost
from gateway.fleet.fingerprints import explain_mismatch
from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Worker
from workers.protocol.messages import ImageRequest, InferRequest

Body = TypeVar("Body", bound=BaseModel)

SUSPECT_AFTER = 2
MAX_UNREACHED = 100  # only so that a worker that passes health checks and refuses all else can't hold a job for ever


class Failover:
    """One job's record of losses. The job's loop runs inside `with`, and begins each attempt with `candidates`."""

    def __init__(
        self, fleet: Fleet, fingerprint: str, name: str | None, tokens: int = 0, images: bool = False, adapter: str = ""
    ) -> None:
        """`tokens` is the context that the job needs."""
        self.alone = False  # the attempt under way is a suspect's
        self._fleet = fleet
        self._needs = fingerprint, name, tokens, adapter
        self._images = images
        self._lost = self._unreached = 0
        self._progress = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._leave_quarantine()

    async def candidates(self) -> list[Worker]:
        """The workers that can take the next attempt. It waits for one, and a suspect for its turn too."""
        self._progress = False
        while True:
            self._leave_quarantine()  # a suspect must not wait for a worker while the others wait for it
            ready = await self._available()
            if self._lost < SUSPECT_AFTER:
                return ready
            await self._fleet.quarantine.acquire()
            self.alone = True
            if ready := [worker for worker in ready if worker.can_run(*self._needs)]:
                return ready

    def made_progress(self) -> None:
        self._progress, self._lost, self._unreached = True, 0, 0
        self._leave_quarantine()

    def lost(self, error: WorkerLost) -> None:
        """Count a failed attempt. Raises ApiError if the job has had too many."""
        if isinstance(error, Unreachable):
            self._unreached += 1
        elif not self._progress and not isinstance(error, Drained):
            self._lost += 1
        if self._lost > SUSPECT_AFTER:
            message = f"{self._lost} workers in a row were lost while running this request. See the server's log."
            raise ApiError(message, status=500, code="worker_lost") from error
        if self._unreached >= MAX_UNREACHED:
            raise ApiError("No worker would take this request. See /status.", status=503, code="no_worker") from error

    async def _available(self) -> list[Worker]:
        try:
            ready = await self._fleet.available(*self._needs)
        except ApiError as error:
            fingerprint, name, _, adapter = self._needs
            if error.code == "no_worker" and (why := explain_mismatch(self._fleet.workers, fingerprint, name, adapter)):
                raise ApiError(f"{error} {why}", status=503, code="no_worker") from None
            raise
        # A worker of an earlier release would ignore them.
        if self._images and not (ready := [each for each in ready if each.handshake and each.handshake.vision]):
            raise ApiError("No worker that takes images is ready. See /status.", status=503, code="no_worker")
        return ready

    def _leave_quarantine(self) -> None:
        if self.alone:
            self.alone = False
            self._fleet.quarantine.release()


def addressed(body: Body, worker: Worker) -> Body:
    """The body, with its model under the fingerprint that this worker knows."""
    if getattr(body, "fingerprint", None) in (None, worker.own_fingerprint):
        return body
    return body.model_copy(update={"fingerprint": worker.own_fingerprint})


async def call(fleet: Fleet, fingerprint: str, name: str | None, path: str, body: BaseModel) -> Any:
    """A plain call to the least loaded worker of a model, and to another if that one is lost."""
    tokens = max(len(each.ids) for each in body.inputs) if isinstance(body, InferRequest) else 0
    with Failover(fleet, fingerprint, name, tokens, isinstance(body, ImageRequest)) as failover:
        while True:
            worker = min(await failover.candidates(), key=lambda each: each.load)
            try:
                async with worker.lease() as client:
                    return await client.call(path, addressed(body, worker))
            except WorkerLost as error:
                failover.lost(error)
