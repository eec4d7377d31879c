"""Decides when a request that keeps losing workers is given up."""

from gateway.errors import ApiError
from gateway.fleet.client import Unreached, WorkerLost

MAX_LOST = 3  # uncapped, one poisonous request would kill every worker
MAX_UNREACHED = 100  # only so that a worker that passes health checks and refuses all else can't hold it for ever


class Attempts:
    def __init__(self) -> None:
        self._lost = self._unreached = 0

    def failed(self, error: WorkerLost, made_progress: bool = False) -> None:
        """Raises ApiError if there is to be no further attempt."""
        if made_progress:
            self._lost = self._unreached = 0
        elif isinstance(error, Unreached):
            self._unreached += 1
        else:
            self._lost += 1
        if self._lost >= MAX_LOST:
            message = f"{MAX_LOST} workers in a row were lost while running this request. See the server's log."
            raise ApiError(message, status=500, code="worker_lost") from error
        if self._unreached >= MAX_UNREACHED:
            raise ApiError("No worker would take this request. See /status.", status=503, code="no_worker") from error
