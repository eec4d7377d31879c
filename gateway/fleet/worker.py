"""What the gateway knows about one worker."""

import asyncio
import time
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
        self.listed = True  # clients can ask for its model; not so before a reload admits it, or once one drops it
        self.retired = False  # the gateway is letting it go
        self.signalled = False  # it has had SIGTERM
        self.last_used = time.monotonic()
        self._leases: set[asyncio.Timeout] = set()

    @property
    def leaving(self) -> bool:
        """Its state stays `ready` while requests need it that no other worker can take."""
        return self.retired or self.signalled

    @property
    def serving(self) -> bool:
        """It takes new requests."""
        return self.state == "ready" and self.listed and not self.leaving

    @property
    def phase(self) -> State:
        """Its state as an operator thinks of it, where `ready` means that it takes new requests."""
        if self.state != "ready" or self.serving:
            return self.state
        return "draining" if self.leaving else "loading"

    @property
    def fingerprint(self) -> str | None:
        return self.handshake.fingerprint if self.handshake else None

    @property
    def max_context(self) -> int:
        return self.handshake.max_context if self.handshake else 0

    @property
    def load(self) -> int:
        return len(self._leases)

    def can_run(self, fingerprint: str, name: str | None, tokens: int) -> bool:
        """A fingerprint doesn't cover the context, so a twin may be too short for a request that began elsewhere."""
        in_use = self.state == "ready" and (self.listed or self.retired)
        same_model = self.fingerprint == fingerprint and name in (None, self.names[0])
        return in_use and same_model and tokens <= self.max_context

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
                    self.last_used = time.monotonic()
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
