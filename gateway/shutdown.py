"""How the gateway stops: /ready fails at once, and it serves on until it is idle or its grace time is over."""

import asyncio
import logging
import math
import signal
import time

from starlette.types import Message, Receive, Scope, Send

from gateway.app import App
from gateway.services import Services
from gateway.tasks import until

log = logging.getLogger("baton")

QUIET_SECONDS = 1.0  # while requests come closer together than this, a load balancer has not noticed yet


class Shutdown:
    """It stands before the app, to know what runs."""

    def __init__(self, services: Services, app: App) -> None:
        self.signals: list[int] = []
        self._services = services
        self._app = app
        self._running = 0
        self._last_arrival = -math.inf
        self._begun = asyncio.Event()
        self._hurry = asyncio.Event()

    @property
    def client_timeout(self) -> float:
        return self._app.client_timeout

    @property
    def exit_code(self) -> int:
        return 128 + self.signals[-1] if self.signals not in ([], [signal.SIGTERM]) else 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":  # so that the client's next request finds another gateway
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        # Probes, scrapes, consoles and reloads would keep it alive for nothing.
        is_work = scope["method"] == "POST" and not scope["path"].startswith("/admin/")
        if is_work:
            self._last_arrival = time.monotonic()
        self._running += is_work
        try:
            await self._app(scope, receive, send_and_close if self.signals else send)
        except asyncio.CancelledError:
            if not self.signals:  # after a signal it is the server's own doing, and uvicorn would log a traceback
                raise
        finally:
            self._running -= is_work

    def on_signal(self, number: int) -> None:
        self.signals.append(number)
        self._services.fleet.stopping = True
        (self._begun if len(self.signals) == 1 else self._hurry).set()

    async def hurried(self) -> None:
        await self._hurry.wait()

    async def finish(self) -> None:
        """Return when the server may close. What still runs then has been failed in its own dialect's form."""
        await self._begun.wait()
        fleet, grace, began = self._services.fleet, self._services.settings.shutdown_timeout, time.monotonic()
        if self._running:
            log.info("Finishing the running requests, for up to %g s. Signal again to stop at once.", grace)
        fleet.notify()

        def is_over() -> bool:
            now = time.monotonic()
            fleet.refusing = now - began >= grace / 2
            quiet = fleet.refusing or now - self._last_arrival >= QUIET_SECONDS
            return (quiet and not self._running) or now - began >= grace

        await until(is_over)
        fleet.close()
