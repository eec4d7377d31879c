"""One worker as the gateway knows it: a state machine, and the facts that it has reported.

Three things change independently, and only through the transitions below.

`state` follows the process, which can do anything between two health checks, so each can follow any other:

    loading    started, mark_loading
    ready      mark_ready, once it has been greeted
    draining   mark_draining, hand_over; or from ready, when it hands an answer back
    down       mark_down, mark_stuck, exited; or from ready, when a job loses it

`membership` is the gateway's own decision, and moves only as `MOVES` allows.

`rest` is where a worker with an --idle-timeout is in its cycle. While it is not awake, jobs wait for it.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from gateway.fleet.client import Drained, Unreachable, WorkerClient, WorkerLost
from workers.protocol.messages import AdapterInfo, DeviceUse, Handshake, Health, State, Stats

FINISHING = "it is finishing requests that no other worker can take"
MAKING_WAY = "it is making way for another model, once its answers end"

Phase = State | Literal["sleeping", "waking"]


class Membership(Enum):
    """A worker's place in the fleet."""

    STANDBY = auto()  # a reload is loading it, and no request knows of it
    ACTIVE = auto()
    RETIRING = auto()  # it is being let go, but its model stays listed, so that requests wait for the next worker
    DROPPED = auto()  # it is being let go, and only requests that have begun may use it


STANDBY, ACTIVE, RETIRING, DROPPED = Membership

MOVES = {
    "admit": {STANDBY: ACTIVE, ACTIVE: ACTIVE},
    "retire": {STANDBY: DROPPED, ACTIVE: RETIRING, RETIRING: RETIRING, DROPPED: DROPPED},
    "drop": dict.fromkeys(Membership, DROPPED),
    "reinstate": {RETIRING: ACTIVE, DROPPED: ACTIVE},
}


class Rest(Enum):
    """A worker's place in the cycle of sleep, in order."""

    AWAKE = auto()
    YIELDING = auto()  # it finishes its jobs, and begins no more
    DOZING = auto()  # its process is exiting
    ASLEEP = auto()  # it has no process
    WAKING = auto()


class IllegalTransition(RuntimeError):
    """A bug: a transition that the worker's present state doesn't allow."""


@dataclass(eq=False, slots=True)
class Lease:
    """One job's use of a worker."""

    scope: asyncio.Timeout
    loss: WorkerLost | None = None  # why the gateway has broken it off


class Worker:
    """A place in the fleet, which keeps its id while processes come and go."""

    def __init__(
        self, worker_id: str, names: list[str] | None = None, label: str | None = None, *, standby: bool = False
    ) -> None:
        self.id = worker_id
        self.names = names or []  # its model's name, then the aliases
        self.adapters: dict[str, str] = {}  # the digests of its LoRA adapters by name, each empty until it has loaded
        self.held: dict[str, AdapterInfo] = {}  # by digest: those, and any that only earlier requests may still use
        self.label = label  # its devices, as the user knows them
        self.client: WorkerClient | None = None
        self.pid: int | None = None
        self.instance: str | None = None  # the start of the process that `handshake` came from
        self.handshake: Handshake | None = None
        self.own_fingerprint: str | None = None  # as it knows itself, which `match_releases` leaves alone
        self.mismatch: str | None = None  # the warning, if its fingerprint has kept it from taking a job
        self.stats = Stats()
        self.devices: list[DeviceUse] = []
        self.seats = 0  # as last reported, which outlasts a sleep
        self.restarts = 0
        self.idle_timeout = 0.0  # 0 if it never sleeps
        self.wakes = self.failed_wakes = 0
        self.waiters: dict[object, float] = {}  # the jobs that wait for it to wake, and since when
        self.last_used = time.monotonic()
        self._state: State = "loading"
        self._reason: str | None = None
        self._membership = STANDBY if standby else ACTIVE
        self._rest = Rest.AWAKE
        self._signalled = asyncio.Event()
        self._stuck = asyncio.Event()
        self._leases: set[Lease] = set()

    # What it is now.

    @property
    def state(self) -> State:
        return self._state

    @property
    def reason(self) -> str | None:
        """Why it takes no new requests, where that needs saying."""
        return MAKING_WAY if self._rest is Rest.YIELDING else self._reason

    @property
    def membership(self) -> Membership:
        return self._membership

    @property
    def rest(self) -> Rest:
        return self._rest

    @property
    def dormant(self) -> bool:
        """Whether a job would have to wait for it to wake."""
        return self._rest is not Rest.AWAKE

    @property
    def all_names(self) -> list[str]:
        return [*self.names, *self.adapters]

    @property
    def listed(self) -> bool:
        """Whether clients can ask for its model."""
        return self._membership in (ACTIVE, RETIRING)

    @property
    def retired(self) -> bool:
        """Whether the gateway is letting it go."""
        return self._membership in (RETIRING, DROPPED)

    @property
    def signalled(self) -> bool:
        """Whether its present process has had SIGTERM."""
        return self._signalled.is_set()

    @property
    def leaving(self) -> bool:
        """Whether it is on its way out. It stays `ready` while requests need it that no other worker can take."""
        return self.retired or self.signalled

    @property
    def serving(self) -> bool:
        """Whether it takes new requests."""
        return self._state == "ready" and self._membership is ACTIVE and not self._signalled.is_set()

    @property
    def on_call(self) -> bool:
        """Whether it takes new requests, now or once they have woken it."""
        return self.serving or (self.dormant and self._membership is ACTIVE)

    @property
    def phase(self) -> Phase:
        """Its state as an operator thinks of it, where `ready` means that it takes new requests."""
        if self._rest in (Rest.ASLEEP, Rest.WAKING):
            return "sleeping" if self._rest is Rest.ASLEEP else "waking"
        if self._rest is Rest.DOZING:  # it is not called asleep before its memory is back
            return "ready" if self.on_call else "draining"
        if self._state != "ready" or self.serving:
            return self._state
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

    def answers_to(self, fingerprint: str) -> bool:
        """A job that began on a worker of an earlier release has the legacy fingerprint."""
        return self.handshake is not None and fingerprint in (self.fingerprint, self.handshake.legacy_fingerprint)

    def holds(self, adapter: str) -> bool:
        """`adapter` is a digest, or empty for the base model."""
        return not adapter or adapter in self.held

    def can_run(self, fingerprint: str, name: str | None, tokens: int, adapter: str = "") -> bool:
        """Whether it can go on with a job now."""
        return self._state == "ready" and not self.dormant and self.suits(fingerprint, name, tokens, adapter)

    def suits(self, fingerprint: str, name: str | None, tokens: int, adapter: str = "") -> bool:
        """Whether it has a job's model. A fingerprint doesn't cover the context, so a replica may be too short."""
        same_model = self.answers_to(fingerprint) and name in (None, self.names[0]) and self.holds(adapter)
        return self._membership is not STANDBY and same_model and tokens <= self.max_context

    async def wait_until_signalled(self) -> None:
        await self._signalled.wait()

    async def wait_until_stuck(self) -> None:
        await self._stuck.wait()

    # Transitions of its process.

    def started(self, pid: int) -> None:
        """Note a new process, which the supervisor has started."""
        self.pid = pid
        self._stuck.clear()
        self.mark_loading()

    def reported(self, health: Health) -> None:
        """Take the facts of a health check."""
        self.pid, self.names, self.stats, self.devices = health.pid, health.names, health.stats, health.devices
        self.seats = health.stats.seats
        if self.handshake is None:
            self.adapters = dict.fromkeys(health.adapters, "")

    def serve_adapters(self, adapters: dict[str, AdapterInfo]) -> None:
        """Give new requests these adapters, and no others."""
        self.adapters = {name: info.digest for name, info in adapters.items()}
        self.held |= {info.digest: info for info in adapters.values()}

    def greeted(self, handshake: Handshake, instance: str) -> None:
        """Take the handshake of a process that is new to the gateway."""
        self.handshake, self.instance = handshake, instance
        self.own_fingerprint, self.mismatch = handshake.fingerprint, None
        self.held = {}
        self.serve_adapters(handshake.adapters)
        self.last_used = time.monotonic()
        self._signalled.clear()

    def mark_loading(self) -> None:
        self._state, self._reason = "loading", None

    def mark_ready(self) -> None:
        if self.handshake is None:
            raise IllegalTransition(f"{self.id} can't be ready before its handshake.")
        self._state, self._reason = "ready", FINISHING if self.leaving else None
        if self._rest is Rest.WAKING:
            self._rest = Rest.AWAKE

    def mark_signalled(self) -> None:
        self._signalled.set()

    def mark_draining(self) -> None:
        self._state, self._reason = "draining", None

    def hand_over(self) -> None:
        """Mark it draining, and move this gateway's answers. Other gateways' stay, and an encoder's calls finish."""
        self.mark_draining()
        if self.handshake and self.handshake.task == "generate":
            self._break_leases(Drained, "it is draining")

    def mark_down(self, reason: str) -> None:
        """Take it out of use, and break off every job on it."""
        self._state, self._reason, self.stats = "down", reason, Stats()
        self._break_leases(WorkerLost, reason)

    def mark_stuck(self, reason: str) -> None:
        """Mark it down, as alive but not working, so that its supervisor ends it."""
        self.mark_down(reason)
        self._stuck.set()

    def exited(self, reason: str) -> None:
        """Note the end of the process that the supervisor started."""
        self.failed_wakes += self._rest is Rest.WAKING
        self.pid, self._rest = None, Rest.AWAKE
        self._signalled.clear()
        self.mark_down(reason)

    # Transitions of its rest.

    def set_yielding(self, yielding: bool) -> None:
        if self._rest not in (Rest.AWAKE, Rest.YIELDING):
            raise IllegalTransition(f"{self.id} is {self._rest.name.lower()}, so it has no way to make.")
        self._rest = Rest.YIELDING if yielding else Rest.AWAKE

    def doze(self) -> None:
        if self.load:
            raise IllegalTransition(f"{self.id} can't sleep while it has jobs.")
        self._rest, self._reason = Rest.DOZING, "it is going to sleep"

    def mark_asleep(self, reason: str | None) -> None:
        """Note that its process has ended. `reason` says how, if that was not by falling asleep."""
        self._state, self._rest, self._reason = "down", Rest.ASLEEP, reason
        self.pid, self.devices = None, []
        self._signalled.clear()

    def wake(self) -> None:
        self._rest, self._reason = Rest.WAKING, None
        self.wakes += 1

    # Transitions of its membership.

    def admit(self) -> None:
        self._move("admit")

    def retire(self) -> None:
        self._move("retire")

    def drop(self) -> None:
        self._move("drop")

    def reinstate(self) -> None:
        self._move("reinstate")

    def _move(self, name: str) -> None:
        if self._membership not in MOVES[name]:
            raise IllegalTransition(f"Can't {name} {self.id}, which is {self._membership.name.lower()}.")
        self._membership = MOVES[name][self._membership]

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[WorkerClient]:
        """Count the block as load, and break it off with WorkerLost if the worker is marked down or hands over."""
        if (client := self.client) is None:
            raise Unreachable("it is not running")
        lease = Lease(asyncio.timeout(None))
        try:
            async with lease.scope:
                self._leases.add(lease)
                try:
                    yield client
                finally:
                    self._leases.discard(lease)
                    self.last_used = time.monotonic()
        except TimeoutError as error:
            raise lease.loss or error from None
        except WorkerLost as error:
            if self._state == "ready" and self.client is client:
                # Send it nothing new until a health check clears it. Its other streams may be fine.
                self._state, self._reason = "draining" if isinstance(error, Drained) else "down", str(error)
            raise

    def _break_leases(self, kind: type[WorkerLost], reason: str) -> None:
        while self._leases:
            lease = self._leases.pop()
            lease.loss = kind(reason)
            lease.scope.reschedule(0)
