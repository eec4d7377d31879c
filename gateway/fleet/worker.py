"""What the gateway knows about one worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gateway.fleet.client import Drained, Unreached, WorkerClient, WorkerLost
from workers.protocol.messages import DeviceUse, Handshake, State, Stats


class Worker:
    """It keeps its id across restarts."""

    def __init__(self, worker_id: str, names: list[str] | None = None, label: str | None = None) -> None:
        self.id = worker_id
        self.names = names or []  # its model's name, then the aliases
        self.label = label  # its devices, as the user knows them
        self.client: WorkerClient | None = None
        self.state: State = "loading"
        self.reason: str | None = None  # why it is down
        self.pid: int | None = None
        self.instance: str | None = None  # the start of the process that `handshake` came from
        self.handshake: Handshake | None = None
        self.stats = Stats()
        self.devices: list[DeviceUse] = []
        self.restarts = 0
        self.stuck = asyncio.Event()  # alive but not working; the supervisor ends it
        self._leases: set[asyncio.Timeout] = set()

    @property
    def fingerprint(self) -> str | None:
        return self.handshake.fingerprint if self.handshake else None

    @property
    def load(self) -> int:
        return len(self._leases)

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[WorkerClient]:
        """Count the block as load, and break it off with WorkerLost if the worker is declared down."""
        if (client := self.client) is None:
            raise Unreached("it is not running")
        try:
            async with asyncio.timeout(None) as scope:
                self._leases.add(scope)
                try:
                    yield client
                finally:
                    self._leases.discard(scope)
        except TimeoutError:
            raise WorkerLost(self.reason) from None
        except WorkerLost as error:
            if self.state == "ready" and self.client is client:
                # Send it nothing new until a health check clears it. Its other streams may be fine.
                self.state, self.reason = "draining" if isinstance(error, Drained) else "down", str(error)
            raise

    def mark_down(self, reason: str) -> None:
        self.state, self.reason, self.stats = "down", reason, Stats()
        while self._leases:
            self._leases.pop().reschedule(0)
