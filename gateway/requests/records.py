"""All that the gateway keeps beyond a request, from the opening of its database to the last write."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from gateway.access.keys import Keys
from gateway.access.ledger import Ledger
from gateway.config import NO_DATABASE, SQLITE, ServerSettings
from gateway.database.client import Database
from gateway.requests.keeper import ResponseKeeper
from workers.common.errors import StartupError

log = logging.getLogger("baton")


class Records:
    """The ledger and the stored responses. With no database named, `usage_file` keeps usage, and nothing else."""

    def __init__(
        self, first: ServerSettings, settings: Callable[[], ServerSettings], keys: Keys, usage_file: Path | None
    ) -> None:
        named = Database(first.database) if first.database and first.database != NO_DATABASE else None
        own = Database(f"{SQLITE}{usage_file}", named=False) if usage_file and first.database is None else None
        self.ledger = Ledger(keys, named or own)
        self.responses = ResponseKeeper(settings, None if first.responses_in_memory else named)
        self._keepers = [self.responses]
        if named and first.responses_in_memory:  # this one stores nothing, but what earlier runs stored must expire
            self._keepers.append(ResponseKeeper(settings, named))
        self._keys = keys

    def is_out(self) -> bool:
        """Whether there is a database, and it doesn't work now."""
        return self.ledger.database is not None and not self.ledger.database.up

    async def open(self) -> None:
        """Refuse a named database that can't be used. The user's own file is no reason not to serve."""
        if (database := self.ledger.database) is not None:
            try:
                await database.open()
            except StartupError as error:
                if database.named:
                    raise
                log.warning("Usage is kept in memory only. %s", error)
                self.ledger.database = None
        if self.ledger.database is None and any(quota.budgets for quota in self._keys.quotas.values()):
            log.warning("With no --database, a restart of this gateway renews every budget.")
        await self.ledger.start()

    async def run(self) -> None:
        """Write in the background, until cancelled, and then write what is left."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.ledger.run())
                for keeper in self._keepers:
                    group.create_task(keeper.run())
        finally:
            await asyncio.gather(self.ledger.finish(), self.responses.finish())
            if self.ledger.database is not None:
                self.ledger.database.close()
