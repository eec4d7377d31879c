"""What lives as long as the gateway, and is shared by its requests."""

import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from gateway.auth import Keys
from gateway.config import ServerSettings
from gateway.fleet.admission import Admission
from gateway.fleet.fleet import Fleet
from gateway.fleet.health import Monitor
from gateway.fleet.routing import Router
from gateway.metrics import Metrics
from gateway.store import Store
from workers.protocol.logs import set_log_format

log = logging.getLogger("baton")


class Handover(NamedTuple):
    """An answer that left its worker unfinished."""

    time: float  # since the epoch
    model: str
    worker: str
    tokens: int  # that it had by then
    reason: str


class Services:
    def __init__(self, settings: ServerSettings) -> None:
        self.fleet = Fleet(settings.failover_timeout)
        self.monitor = Monitor(self.fleet, settings.worker_timeout)
        self.metrics = Metrics(self.fleet)
        self.router = Router()
        self.admission = Admission(self.fleet, settings.max_queue)
        self.keys = Keys()
        self.store = Store()
        self.handovers: deque[Handover] = deque(maxlen=100)
        self.reload: Callable[[], Awaitable[dict[str, Any]]] | None = None  # set by whoever staffs the fleet
        self.started = int(time.time())
        self.unknown_fields: set[str] = set()  # those already logged
        self.apply(settings)

    def apply(self, settings: ServerSettings) -> None:
        """Take new settings. Requests read `settings` as they need them."""
        self.keys.update(settings)  # first, since it may refuse them
        set_log_format(settings.log_format)
        if self.keys.keyless and not self.keys.loopback:
            log.warning("There is no API key, so anyone who can reach %s can use this server.", settings.host)
        self.settings = settings
        self.admission.max_queue = settings.max_queue
        self.fleet.patience, self.monitor.timeout = settings.failover_timeout, settings.worker_timeout
