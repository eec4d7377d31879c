"""Keeps stored responses: in memory, and in a database if the operator names one.

The database then has the last word, since another gateway may have made or deleted a response. The copies in memory
are those that wait to be written, and all that there is in an outage.
"""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from gateway.config import ServerSettings
from gateway.database.client import Database, Outage
from gateway.database.rows import ResponseRow
from gateway.errors import ApiError
from gateway.requests.store import MEMORY_BYTES, ResponseStore, StoredResponse

if TYPE_CHECKING:
    from gateway.database.transaction import Transaction

log = logging.getLogger("baton")

READ_SECONDS = 5  # for a response that has no copy here
RETRY_SECONDS = 0.5
TRIM_SECONDS = 60  # between deletions of expired responses
RECOUNT_SECONDS = 1  # for which a gateway takes the others to have stored nothing
LAST_WRITE_SECONDS = 3
BATCH_BYTES = 8 * 2**20

_ID = re.compile("resp_[0-9a-f]{24}")


class _Unsaved(NamedTuple):
    owner: str
    saved: asyncio.Event
    since: float


class ResponseKeeper:
    """The stored responses of every key."""

    def __init__(self, settings: Callable[[], ServerSettings], database: Database | None) -> None:
        self.database = database
        self._settings = settings
        self._copies = ResponseStore()
        self._unsaved: dict[str, _Unsaved] = {}  # by id, oldest first
        self._writing = asyncio.Lock()
        self._wanted = asyncio.Event()
        self._total = 0  # of the sizes in the database, as far as this gateway knows
        self._trimmed_at = -float("inf")

    def put(self, owner: str, response_id: str, stored: StoredResponse) -> bool:
        """Store a response, with no wait. Returns False if it is too large to keep."""
        if not self._memory.put(owner, response_id, stored):
            return False
        if self.database is not None:
            self._unsaved[response_id] = _Unsaved(owner, asyncio.Event(), time.monotonic())
            self._wanted.set()
        return True

    async def saved(self, response_id: str) -> None:
        """Return once any gateway can read the response, or it is plain that this will take a while."""
        if self.database and self.database.up and (unsaved := self._unsaved.get(response_id)):
            seconds, oldest = self._settings().database_timeout, next(iter(self._unsaved.values()))
            if time.monotonic() - oldest.since < seconds:  # a stuck write is no outage until STUCK_SECONDS have passed
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await unsaved.saved.wait()

    async def get(self, owner: str, response_id: str) -> StoredResponse | None:
        copy = self._memory.get(owner, response_id)
        if self.database is None or response_id in self._unsaved or not _ID.fullmatch(response_id):
            return copy
        seconds = max(self._settings().database_timeout, 0 if copy else READ_SECONDS)
        try:
            stored = await self.database.ask(partial(_read, owner, response_id, self._since), seconds)
        except Outage:
            if copy is None:
                raise _unavailable("read", "Try again soon, or send the whole conversation in `input`") from None
            return copy
        if stored is None:
            self._forget(owner, response_id)
        return stored

    async def delete(self, owner: str, response_id: str) -> bool:
        """Returns False if there was no such response."""
        if self.database is None or not _ID.fullmatch(response_id):
            return self._forget(owner, response_id)
        since, seconds = self._since, max(self._settings().database_timeout, READ_SECONDS)
        try:
            async with asyncio.timeout(seconds if self.database.up else 0), self._writing:  # a write would revive it
                found = await self.database.ask(lambda each: each.delete_response(owner, response_id, since), seconds)
                was_here = self._forget(owner, response_id)
                return found or (was_here and self._unsaved.pop(response_id, None) is not None)
        except (Outage, TimeoutError):
            raise _unavailable("deleted", "Try again soon") from None

    async def run(self) -> None:
        """Write new responses, and delete old ones."""
        swept_at = 0.0
        while True:
            if time.monotonic() - swept_at >= self._trim_every:
                swept_at = time.monotonic()
                self._memory.trim()
            if self.database is not None and not await self._write(self.database):
                await asyncio.sleep(RETRY_SECONDS)
            elif not self._unsaved:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._trim_every):
                        await self._wanted.wait()
                self._wanted.clear()

    async def finish(self) -> None:
        """Write the last responses, once `run` has been cancelled."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_WRITE_SECONDS):
                while self.database and self._unsaved and await self._write(self.database):
                    pass
        if self._unsaved:
            log.warning("The database may lack the last %d stored responses.", len(self._unsaved))

    @property
    def _memory(self) -> ResponseStore:
        """The copies, under the settings as they are now."""
        settings = self._settings()
        size = settings.response_store_size
        self._copies.max_bytes = min(size, MEMORY_BYTES) if self.database else size
        self._copies.ttl = settings.response_ttl
        return self._copies

    @property
    def _since(self) -> float:
        return time.time() - self._settings().response_ttl

    @property
    def _trim_every(self) -> float:
        return min(TRIM_SECONDS, max(1, self._settings().response_ttl))

    def _forget(self, owner: str, response_id: str) -> bool:
        if found := self._memory.peek(owner, response_id) is not None:
            self._memory.delete(owner, response_id)
        return found

    def _next_batch(self) -> dict[str, tuple[str, StoredResponse]]:
        """The oldest unsaved responses. Those that have left the memory meanwhile are given up."""
        batch, size, memory = {}, 0, self._memory
        for response_id, (owner, saved, _) in list(self._unsaved.items()):
            if (stored := memory.peek(owner, response_id)) is None:
                del self._unsaved[response_id]
                saved.set()
            elif size < BATCH_BYTES:
                batch[response_id] = owner, stored
                size += stored.size
        return batch

    async def _write(self, database: Database) -> bool:
        """Write a batch, and trim if that is due. Returns False in an outage."""
        async with self._writing:
            batch, since, limit = self._next_batch(), self._since, self._settings().response_store_size
            if not database.up:
                return False
            total = self._total + sum(stored.size for _, stored in batch.values())
            began = time.monotonic()
            trims = total > limit or began - self._trimmed_at >= (RECOUNT_SECONDS if batch else self._trim_every)

            def write(transaction: "Transaction") -> int:
                transaction.add_responses([_row(name, *entry) for name, entry in batch.items()])
                return transaction.trim_responses(since, limit) if trims else total

            try:
                self._total = await database.run(write) if batch or trims else total
            except Outage:
                return False
            self._trimmed_at = began if trims else self._trimmed_at
            for response_id in batch:
                self._unsaved.pop(response_id).saved.set()
            return True


def _row(response_id: str, owner: str, stored: StoredResponse) -> ResponseRow:
    earlier, output = b"\n".join(stored.earlier), b"\n".join(stored.output)
    return ResponseRow(response_id, owner, stored.created_at, stored.size, stored.response, earlier, output)


def _read(owner: str, response_id: str, since: float, transaction: "Transaction") -> StoredResponse | None:
    if (row := transaction.response(owner, response_id, since)) is None:
        return None
    return StoredResponse(row.response, tuple(row.earlier.splitlines()), tuple(row.output.splitlines()), row.created_at)


def _unavailable(done: str, fix: str) -> ApiError:
    message = f"The database is out, so this response can't be {done} now. {fix}."
    return ApiError(message, status=503, code="database_unavailable")
