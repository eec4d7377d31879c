"""How the gateway stops: /ready fails at once, and it serves on until it is idle or its grace time is over."""

import asyncio
import logging
import signal
import time

from gateway.requests.services import Services
from gateway.server.app import App

log = logging.getLogger("baton")

QUIET_SECONDS = 1.0  # while requests come closer together than this, a load balancer has not noticed yet


class Shutdown:
    """The signals that the gateway has had. The first begins to stop it, and a second sets `hurried`."""

    def __init__(self, services: Services, app: App) -> None:
        self.hurried = asyncio.Event()
        self._services = services
        self._app = app
        self._signals: list[int] = []
        self._begun = asyncio.Event()

    @property
    def exit_code(self) -> int:
        return 128 + self._signals[-1] if self._signals not in ([], [signal.SIGTERM]) else 0

    def on_signal(self, number: int) -> None:
        self._signals.append(number)
        self._services.fleet.stopping = True
        (self._begun if len(self._signals) == 1 else self.hurried).set()

    async def finish(self) -> None:
        """Return when the server may close. What still runs then has been failed in its own dialect's form."""
        await self._begun.wait()
        app, fleet = self._app, self._services.fleet
        grace, began = self._services.config.settings.shutdown_timeout, time.monotonic()
        if app.running:
            log.info("Finishing the running requests, for up to %g s. Signal again to stop at once.", grace)
        fleet.notify()
        while (now := time.monotonic()) - began < grace:
            fleet.refusing = now - began >= grace / 2
            if not app.running and (fleet.refusing or now - app.last_arrival >= QUIET_SECONDS):
                break
            await asyncio.sleep(0.05)
        fleet.close()
