"""Every statement, the same for SQLite and PostgreSQL.

Gateways can't deadlock, since each takes its rows in one order: usage, then buckets, both sorted.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from functools import cache

from sqlalchemy import Connection, Executable, Table, bindparam, delete, func, select
from sqlalchemy.dialects import postgresql, sqlite

from gateway.database.rows import Counts, Levels, ResponseRow, Selection, Usage, UsageId
from gateway.database.tables import buckets, gateways, holds, responses, usage

TRIMMED = 0.9  # of the limit; room is made for many responses at once, since adding up their sizes takes a while
OLDEST_AT_ONCE = 500
TRIM_LOCK = int.from_bytes(b"baton-r")

_SPENT = (
    select(usage.c.key, usage.c.day, func.sum(usage.c.prompt_tokens + usage.c.completion_tokens))
    .where(usage.c.key.in_(bindparam("keys")), usage.c.day >= bindparam("since"))
    .group_by(usage.c.key, usage.c.day)
)
_HELD = (
    select(holds.c.key, func.sum(holds.c.tokens))
    .where(holds.c.key.in_(bindparam("keys")), holds.c.gateway != bindparam("own"), holds.c.at > bindparam("since"))
    .group_by(holds.c.key)
)


class Transaction:
    """One transaction. Its methods block, so a gateway calls them through `Database.run`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._dialect = connection.dialect.name

    def ping(self) -> None:
        self._connection.exec_driver_sql("SELECT 1")

    def add_usage(self, gateway: str, batch: int, rows: Usage, now: float) -> None:
        """Add a gateway's next batch, unless it is there already: a commit can succeed and its reply be lost."""
        if self._connection.execute(_next_batch(self._dialect), {"id": gateway, "batch": batch, "at": now}).all():
            values = [row._asdict() | counts._asdict() for row, counts in sorted(rows.items())]
            self._connection.execute(_upsert(self._dialect, usage, adds=True), values)

    def usage(self, wanted: Selection) -> Usage:
        names = {name: value for name in ("key", "model") if (value := getattr(wanted, name)) is not None}
        query = select(*usage.c[*UsageId._fields, *Counts._fields]).filter_by(**names)
        rows = self._connection.execute(query.where(usage.c.day.between(wanted.since, wanted.until)))
        return {UsageId(*row[:3]): Counts(*row[3:]) for row in rows}

    def spent(self, keys: Collection[str], since: date) -> dict[str, dict[date, int]]:
        """Each key's tokens, by day."""
        days: dict[str, dict[date, int]] = {key: {} for key in keys}
        for key, day, tokens in self._connection.execute(_SPENT, {"keys": list(keys), "since": since}) if keys else ():
            days[key][day] = int(tokens)
        return days

    def lock_buckets(self, keys: Collection[str]) -> dict[str, Levels]:
        """Until this transaction ends, no other gateway decides on these keys."""
        lock, empty = _lock(self._dialect), Levels(0, 0, 0)._asdict()
        return {key: Levels(*self._connection.execute(lock, {"key": key, **empty}).one()) for key in sorted(keys)}

    def set_buckets(self, levels: Mapping[str, Levels]) -> None:
        if values := [{"key": key, **each._asdict()} for key, each in levels.items()]:
            self._connection.execute(_upsert(self._dialect, buckets), values)

    def held_elsewhere(self, gateway: str, keys: Collection[str], since: float) -> dict[str, int]:
        """What the other gateways have held of each key's budget. One that is silent since then has lost its hold."""
        rows = self._connection.execute(_HELD, {"keys": list(keys), "own": gateway, "since": since}) if keys else ()
        return dict.fromkeys(keys, 0) | {key: int(tokens) for key, tokens in rows}

    def set_holds(self, gateway: str, held: Mapping[str, int], now: float) -> None:
        if values := [{"key": key, "gateway": gateway, "tokens": tokens, "at": now} for key, tokens in held.items()]:
            self._connection.execute(_upsert(self._dialect, holds), values)

    def forget_gateways(self, before: float) -> None:
        for table in (gateways, holds):
            self._connection.execute(delete(table).where(table.c.at < before))

    def add_responses(self, rows: Sequence[ResponseRow]) -> None:
        if rows:
            statement = _insert(self._dialect, responses).on_conflict_do_nothing()
            self._connection.execute(statement, [row._asdict() for row in rows])

    def response(self, key: str, response_id: str, since: float) -> ResponseRow | None:
        query = select(responses).filter_by(id=response_id, key=key).where(responses.c.created_at > since)
        row = self._connection.execute(query).first()
        return None if row is None else ResponseRow(*row)

    def delete_response(self, key: str, response_id: str, since: float) -> bool:
        statement = delete(responses).filter_by(id=response_id, key=key).where(responses.c.created_at > since)
        return self._connection.execute(statement).rowcount > 0

    def trim_responses(self, since: float, limit: int) -> int:
        """Drop expired responses. Over the limit, the key that holds the most loses its oldest. Returns what stays."""
        execute, column = self._connection.execute, responses.c
        if self._dialect == "postgresql":  # or two gateways would each make room, and could deadlock
            execute(select(func.pg_advisory_xact_lock(TRIM_LOCK)))
        execute(delete(responses).where(column.created_at <= since))
        totals = execute(select(column.key, func.sum(column.size)).group_by(column.key))
        sizes = {key: int(size) for key, size in totals}
        if (total := sum(sizes.values())) <= limit:
            return total
        oldest: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)  # last in the list
        while total > limit * TRIMMED:
            key = max(sizes, key=sizes.__getitem__)
            if not oldest[key]:
                query = select(column.id, column.size).filter_by(key=key).order_by(column.created_at)
                oldest[key] = [(name, size) for name, size in execute(query.limit(OLDEST_AT_ONCE))][::-1]
            if not oldest[key] or (len(oldest[key]) == 1 and total <= limit):
                break  # they have been deleted meanwhile, or a key's newest would go for the margin's sake
            name, size = oldest[key].pop()
            execute(delete(responses).filter_by(id=name))
            sizes[key] -= size
            total -= size
        return total


def _insert(dialect: str, table: Table) -> postgresql.Insert | sqlite.Insert:
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


@cache
def _upsert(dialect: str, table: Table, adds: bool = False) -> Executable:
    """An insert that replaces the values of a row that is there, or adds to them."""
    insert = _insert(dialect, table)
    changed = [each for each in table.c if not each.primary_key]
    values = {each.name: each + insert.excluded[each.name] if adds else insert.excluded[each.name] for each in changed}
    return insert.on_conflict_do_update(index_elements=table.primary_key, set_=values)


@cache
def _next_batch(dialect: str) -> Executable:
    insert = _insert(dialect, gateways)
    values = {"batch": insert.excluded.batch, "at": insert.excluded.at}
    is_new = gateways.c.batch < insert.excluded.batch
    return insert.on_conflict_do_update(index_elements=["id"], set_=values, where=is_new).returning(gateways.c.id)


@cache
def _lock(dialect: str) -> Executable:
    """An update that changes nothing, since SQLite has no SELECT FOR UPDATE and the row may not be there yet."""
    insert = _insert(dialect, buckets).on_conflict_do_update(index_elements=["key"], set_={"at": buckets.c.at})
    return insert.returning(*buckets.c[*Levels._fields])
