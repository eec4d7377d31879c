"""The database as the event loop sees it: transactions run in threads, within a time, and any failure is an outage."""

import asyncio
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from anyio import to_thread

from gateway.config import SQLITE
from workers.common.errors import StartupError
from workers.common.fair_pool import current_tenant

if TYPE_CHECKING:  # SQLAlchemy takes as long to import as the rest of the gateway
    from sqlalchemy import Engine

    from gateway.database.transaction import Transaction

log = logging.getLogger("baton")

T = TypeVar("T")

STUCK_SECONDS = 15  # after which a transaction is given up, and the next takes a new connection
READS_EACH = 2  # that one key's requests may have under way


class Outage(Exception):
    """The database failed or was too slow. The transaction may have been committed all the same."""


def usage_file() -> Path:
    """Where `baton serve` keeps usage, unless it is given a database."""
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")  # noqa: PTH111  # pathlib may raise
    return Path(data, "baton", "usage.db")


class Database:
    """One database, and whether it works now."""

    def __init__(self, url: str, named: bool = True) -> None:
        self.named = named  # by the operator; if not, it is the user's own file, and keeps only usage
        self.path = Path(url.removeprefix(SQLITE)) if url.startswith(SQLITE) else None
        self.problem: str | None = None  # in an outage, its cause
        self._url = url
        self._engine: Engine | None = None
        self._migrated = False
        self._opening = threading.Lock()
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(READS_EACH))

    @property
    def up(self) -> bool:
        return self.problem is None

    def _transact(self, work: Callable[["Transaction"], T]) -> T:
        """Run a transaction in this thread. Before the database first works, a lasting fault is a StartupError."""
        from sqlalchemy.exc import DBAPIError

        from gateway.database import engine
        from gateway.database.transaction import Transaction

        with self._opening:
            self._engine = self._engine or engine.connect(self._url)
        try:
            if not self._migrated:
                engine.migrate(self._engine)
                self._migrated = True
            with self._engine.begin() as connection:
                return work(Transaction(connection))
        except DBAPIError as error:
            if self._migrated or engine.will_pass(self._engine, error):
                self._migrated = False  # what comes back may be a new database, or a newer release's
                raise Outage(engine.explain(error)) from None
            name = f"The database {self.path}" if self.path else "The database"
            raise StartupError(f"{name} can't be used: {engine.explain(error)}. Check --database.") from None

    async def open(self) -> None:
        """Check the database and migrate it, however long that takes. An outage is no reason not to start."""
        try:
            if self.path and not self.named:
                if self.path.parts[0] == "~":  # or a folder of that name would be made here
                    raise StartupError("This user has no home folder. Set XDG_DATA_HOME, or --database.")
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            await to_thread.run_sync(self._transact, lambda transaction: None, abandon_on_cancel=True)
        except OSError as error:
            raise StartupError(f"Cannot create {error.filename}: {error.strerror}.") from None
        except Outage as outage:
            self.failed(str(outage))

    async def run(self, work: Callable[["Transaction"], T], seconds: float = STUCK_SECONDS) -> T:
        """Run a transaction, or raise Outage. anyio's threads are daemons, so a frozen server can't hold up an exit."""
        try:
            async with asyncio.timeout(seconds):
                return await to_thread.run_sync(self._transact, work, abandon_on_cancel=True)
        except TimeoutError:
            self.close()  # its other connections may be as dead
            problem = f"it did not answer within {seconds:g} s"
        except (Outage, StartupError) as error:
            problem = str(error).rstrip(".")
        except Exception as error:  # a bug here must not end the answers either
            log.exception("A transaction failed")
            problem = type(error).__name__
        self.failed(problem)
        raise Outage(problem)

    async def ask(self, work: Callable[["Transaction"], T], seconds: float) -> T:
        """As `run`, for a request: keys take turns, and a known outage costs no wait."""
        async with self._turns[current_tenant.get()]:
            if self.problem is not None:
                raise Outage(self.problem)
            return await self.run(work, seconds)

    def failed(self, problem: str) -> None:
        if self.problem is None:
            meanwhile = "Until it is back, this gateway enforces the limits alone and keeps usage in memory."
            log.warning("The database is out: %s. %s", problem, meanwhile)
        self.problem = problem

    def recovered(self) -> None:
        if self.problem is not None:
            log.info("The database is back.")
        self.problem = None

    def close(self) -> None:
        """Close the idle connections. A later transaction opens another."""
        if self._engine is not None:
            self._engine.dispose()
