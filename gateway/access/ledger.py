"""Holds keys to their limits and records their usage, alone or with the other gateways on one database.

The limits are always decided here, in memory. With a named database, a limited key's request waits for an exchange:
one transaction that writes the usage so far, locks the key's row, brings its limits up to date, decides on all its
waiting requests, and writes the limits back. Without an answer in time, the request is decided on what is known.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from anyio import from_thread

from gateway.access.budgets import check_budgets, today
from gateway.access.keys import Caller, Key, Keys
from gateway.access.meter import Meter
from gateway.access.rates import Quota
from gateway.database.client import Database, Outage
from gateway.database.rows import Counts, Levels, Selection, Usage
from gateway.errors import ApiError

if TYPE_CHECKING:
    from gateway.database.transaction import Transaction

log = logging.getLogger("baton")

WRITE_SECONDS = 1  # between exchanges that no request asks for; so much usage can be lost to a kill -9
HOLD_SECONDS = 10  # that a silent gateway's running requests still hold their part of a budget
SETTLE_SECONDS = 0.05  # for another gateway to give back what a request that has just ended did not use
REPORT_SECONDS = 5
LAST_WRITE_SECONDS = 3
FORGET_SECONDS = 90 * 86400  # a gateway's last batch is remembered for longer than any outage


class _Claim(NamedTuple):
    """A request that waits for an exchange."""

    decide: Callable[[], None]
    refusal: asyncio.Future[ApiError | None]


class _Standing(NamedTuple):
    """What the database says of some keys."""

    levels: dict[str, Levels]  # of those that are locked
    spent: dict[str, dict[date, int]]  # of those with a budget
    held: dict[str, int]  # by other gateways


class Ledger:
    """Every key's usage, budgets and rates."""

    def __init__(self, keys: Keys, database: Database | None = None) -> None:
        self.database = database
        self.timeout = 0.5  # `LiveConfig` sets it
        self.meter = Meter()
        self._keys = keys
        self._id = secrets.token_hex(8)
        self._batch: Usage = {}  # sent, and not known to be written
        self._batch_number = 0
        self._exchange_id: object = None  # of the one that has not been given up
        self._claims: defaultdict[str, list[_Claim]] = defaultdict(list)
        self._changed: dict[str, Quota] = {}  # the keys whose limits the next exchange must share
        self._held_elsewhere: dict[str, int] = {}
        self._readers: list[asyncio.Future[None]] = []  # which wait until all usage so far is written
        self._wanted = asyncio.Event()

    async def admit(self, key: Key) -> None:
        """Count a request against its key's rate, before its body is read."""
        if key.quota is not None:
            check_budgets(key.quota.budgets, self.meter.spent[key.name])
            if key.quota.requests is not None:
                await self._in_turn(key.name, key.quota, key.quota.admit)

    async def reserve(self, caller: Caller, estimate: int) -> None:
        """Set aside the tokens that a request may come to, and count those that it uses."""
        name, quota = caller.key.name, caller.key.quota
        if quota is None or not (quota.tokens or quota.budgets):
            self.meter.follow(caller, 0)
            return

        def decide() -> None:
            if quota.budgets:
                held = self.meter.held[name] + self._held_elsewhere.get(name, 0)
                check_budgets(quota.budgets, self.meter.spent[name], held)
            caller.reservation = quota.reserve(estimate)
            caller.held.callback(self._settle, caller, quota)
            self.meter.follow(caller, estimate)

        try:
            try:
                await self._in_turn(name, quota, decide)
            except ApiError as error:
                if error.code != "rate_limit_exceeded" or not self._shares:
                    raise
                await asyncio.sleep(SETTLE_SECONDS)  # a client's next request can outrun the news of its last
                await self._in_turn(name, quota, decide)
        except ApiError:
            if quota.requests is not None:
                quota.requests.take(-1)  # a refusal costs nothing
                self._share(name, quota)
            raise

    async def usage(self, wanted: Selection) -> tuple[Usage, bool]:
        """The rows up to this moment, and whether they are all. An outage leaves those that wait to be written."""
        if (database := self.database) is not None:
            if database.up:
                self._readers.append(written := asyncio.get_running_loop().create_future())
                self._wanted.set()
                if not (await asyncio.wait([written], timeout=REPORT_SECONDS))[0]:
                    database.failed(f"it did not answer within {REPORT_SECONDS} s")
            with contextlib.suppress(Outage):
                return await database.ask(lambda transaction: transaction.usage(wanted), REPORT_SECONDS), True
        return {row: counts for row, counts in self._unwritten().items() if wanted.includes(row)}, database is None

    async def start(self) -> None:
        """Learn what the keys have spent, before any request comes."""
        if self.database is not None and self.database.up:
            with contextlib.suppress(Outage):
                await self.database.run(lambda transaction: transaction.forget_gateways(time.time() - FORGET_SECONDS))
                await self._write(self.database, everyone=True)

    async def run(self) -> None:
        """Exchange with the database whenever a request waits for it, and every second."""
        while (database := self.database) is None:
            await asyncio.sleep(WRITE_SECONDS)
            self.meter.read()  # an answer that outgrows its estimate counts against a budget all the same
        due = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self._wanted.wait()
            self._wanted.clear()
            readers, self._readers = self._readers, []
            if everyone := bool(readers) or time.monotonic() >= due:
                due = time.monotonic() + WRITE_SECONDS
                self.meter.read()
            try:
                await self._write(database, everyone)
                database.recovered()
            except Outage:
                self._held_elsewhere.clear()
                for name in list(self._claims):
                    self._decide_claims(name)
                due = time.monotonic() + WRITE_SECONDS
            for reader in readers:
                reader.set_result(None)

    async def finish(self) -> None:
        """Write the last usage, once `run` has been cancelled. What can't be written goes to the log."""
        if self.database is None:
            return
        if self._unwritten() or self._changed:
            with contextlib.suppress(Outage, TimeoutError):
                async with asyncio.timeout(LAST_WRITE_SECONDS):
                    await self._write(self.database, everyone=False)
        for row, counts in self._unwritten().items():
            fields = row._asdict() | counts._asdict() | {"day": row.day.isoformat()}
            log.warning("The database may lack this usage:", extra={"fields": fields})

    @property
    def _shares(self) -> bool:
        """Whether other gateways can be heard from now."""
        return self.database is not None and self.database.named and self.database.up

    def _unwritten(self) -> Usage:
        self.meter.read()
        parts = self._batch, self.meter.unwritten
        return {row: parts[0].get(row, Counts()).plus(parts[1].get(row, Counts())) for part in parts for row in part}

    def _share(self, name: str, quota: Quota) -> None:
        if self.database is not None and self.database.named:
            self._changed[name] = quota
            if self.database.up:
                self._wanted.set()

    def _settle(self, caller: Caller, quota: Quota) -> None:
        if caller.reservation is not None:
            caller.reservation.settle()
        self._share(caller.key.name, quota)

    async def _in_turn(self, name: str, quota: Quota, decide: Callable[[], None]) -> None:
        """Call `decide` while this gateway has the key's row, or failing that, without it."""
        self._share(name, quota)
        if self.database is not None and self._shares:
            self._claims[name].append(claim := _Claim(decide, asyncio.get_running_loop().create_future()))
            try:
                await asyncio.wait([claim.refusal], timeout=self.timeout)
            finally:
                claim.refusal.cancel()  # unless it is done
            if not claim.refusal.cancelled():
                if refusal := claim.refusal.result():
                    raise refusal
                return
            self.database.failed(f"it did not answer within {self.timeout:g} s (--database-timeout)")
            self._held_elsewhere.clear()
            self._share(name, quota)
        decide()

    def _decide_claims(self, name: str) -> None:
        for claim in self._claims.pop(name, ()):
            if not claim.refusal.done():  # or its client has left, or it has been decided alone
                try:
                    claim.decide()
                    claim.refusal.set_result(None)
                except ApiError as error:
                    claim.refusal.set_result(error)

    async def _write(self, database: Database, everyone: bool) -> None:
        """Write all usage so far. With `everyone`, also bring the keys up to date that no request waits for."""
        if self._batch:  # it goes again as it was, since the database may have it
            await self._exchange(database, {}, [])
        self._batch, self._batch_number = self.meter.take(), self._batch_number + 1
        quotas = self._keys.quotas
        if everyone and database.named:
            busy = {name: quotas[name] for name in self.meter.busy_keys if name in quotas}
            self._changed |= {name: quota for name, quota in busy.items() if quota.tokens or quota.budgets}
        locked, self._changed = self._changed, {}
        budgeted = [name for name, quota in ((quotas if everyone else {}) | locked).items() if quota.budgets]
        if not (self._batch or locked or budgeted) and database.path and database.up:
            return  # a file needs no watching
        try:
            await self._exchange(database, locked, budgeted)
        except BaseException:
            self._changed |= locked
            raise

    async def _exchange(self, database: Database, locked: dict[str, Quota], budgeted: list[str]) -> None:
        batch, number, own = self._batch, self._batch_number, object()
        decide = partial(self._decide, own, locked)

        def exchange(transaction: "Transaction") -> None:
            if batch:
                transaction.add_usage(self._id, number, batch, time.time())
            elif not (locked or budgeted):
                transaction.ping()
            levels = transaction.lock_buckets(locked)
            spent = transaction.spent(budgeted, today().replace(day=1))
            held = transaction.held_elsewhere(self._id, locked.keys() & budgeted, time.time() - HOLD_SECONDS)
            if locked or budgeted:
                levels, held = from_thread.run_sync(decide, _Standing(levels, spent, held))
                transaction.set_buckets(levels)
                transaction.set_holds(self._id, held, time.time())

        self._exchange_id, written = own, False
        try:
            await database.run(exchange)
            self._batch, written = {}, True
        finally:
            self._exchange_id = None
            for quota in locked.values():
                quota.shared(written)

    def _decide(
        self, exchange_id: object, locked: dict[str, Quota], standing: _Standing
    ) -> tuple[dict[str, Levels], dict[str, int]]:
        """The middle of an exchange, on the event loop. Returns the locked keys' new levels and holds."""
        if exchange_id is not self._exchange_id:
            raise Outage("it answered too late")
        meter, levels, held = self.meter, {}, {}
        for name, days in standing.spent.items():
            meter.spent[name] = Counter(days) + meter.unwritten_tokens(name)
        self._held_elsewhere |= standing.held
        for name, quota in locked.items():
            now = max(time.time(), standing.levels[name].at)  # another gateway's clock may be ahead
            quota.adopt(standing.levels[name], now)
            self._decide_claims(name)
            levels[name] = quota.share(now)
            if quota.budgets:
                held[name] = meter.held[name] + meter.unwritten_tokens(name).total()
        return levels, held
