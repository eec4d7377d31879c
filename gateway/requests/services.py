"""What lives as long as the gateway, and is shared by its requests."""

import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from gateway.access.admission import Admission
from gateway.access.keys import Keys
from gateway.config import ServerSettings
from gateway.fleet.fleet import Fleet
from gateway.fleet.health import HealthMonitor
from gateway.fleet.routing import Router
from gateway.requests.metrics import Metrics
from gateway.requests.records import Records
from gateway.supervisor.reload import LiveConfig, Reloader
from workers.protocol.messages import ImageTokens


class FailoverRecord(NamedTuple):
    """An answer that left its worker unfinished."""

    time: float  # since the epoch
    model: str
    worker: str
    tokens: int  # that it had by then
    reason: str


class Services:
    """The gateway's parts, wired together. Read `config.settings` when you need it, since a reload replaces it."""

    def __init__(self, settings: ServerSettings, usage_file: Path | None = None) -> None:
        self.fleet = Fleet(settings.failover_timeout)
        self.monitor = HealthMonitor(self.fleet, settings.worker_timeout)
        self.router = Router()
        self.keys = Keys()
        self.records = Records(settings, lambda: self.config.settings, self.keys, usage_file)
        self.admission = Admission(self.fleet, settings.max_queue, self.records.ledger)
        self.config: LiveConfig = LiveConfig(settings, self.keys, self.admission, self.monitor)
        self.reloader: Reloader[Any] | None = None  # once the fleet has a source of workers
        self.metrics = Metrics(self.fleet)
        self.metrics.database_out.set_function(self.records.is_out)
        self.image_tokens: dict[str, ImageTokens] = {}  # by digest, least recently used first
        self.failovers: deque[FailoverRecord] = deque(maxlen=100)
        self.started = int(time.time())
