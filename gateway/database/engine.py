"""Connects to a database, and brings its tables up to this release's version."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from gateway.config import SQLITE
from gateway.database.tables import VERSION, VERSION_TABLE
from gateway.database.transaction import Transaction
from workers.common.errors import StartupError

MIGRATION_LOCK = int.from_bytes(b"baton")
BUSY_SECONDS = 5  # that SQLite waits for another process's transaction

# libpq's, unless the URL has its own. Without them, a server that has vanished holds a thread for many minutes.
CONNECTION_DEFAULTS = {
    "application_name": "baton",
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "10",
}
# So that a gateway that freezes in a transaction can't keep the others from a key's row.
SESSION = "SET idle_in_transaction_session_timeout = '5s'; SET lock_timeout = '10s'"
# No request's text belongs in an error. The callers bound the connections, and a stuck one must not count.
OPTIONS: dict[str, Any] = {"hide_parameters": True, "max_overflow": -1}


def connect(url: str, writes: bool = True) -> Engine:
    """An engine, which has not reached the database yet. Only one that `writes` creates or sets up a file."""
    return _sqlite(Path(url.removeprefix(SQLITE)), writes) if url.startswith(SQLITE) else _postgresql(url)


def _sqlite(path: Path, writes: bool) -> Engine:
    engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": BUSY_SECONDS}, **OPTIONS)
    if not writes:
        return engine

    @event.listens_for(engine, "do_connect")
    def create(*arguments: object) -> None:
        """Make the file private, as SQLite would not. Its journals get the same mode."""
        try:
            with suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
        except OSError as error:
            fix = "Its folder must exist, and an absolute path takes four slashes: sqlite:////var/lib/baton.db"
            raise StartupError(f"Cannot create the database {path}: {error.strerror}. {fix}") from None

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, record: object) -> None:
        _use_write_ahead_log(connection)
        connection.execute("PRAGMA synchronous = NORMAL")  # a commit outlives a kill -9, with no wait for the disk
        connection.execute("PRAGMA secure_delete = ON")  # a deleted response is overwritten

    return engine


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """With it, readers hold up no writer. When two processes switch a new file at once, SQLite won't wait."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def _postgresql(url: str) -> Engine:
    try:
        parsed = make_url(url).set(drivername="postgresql+psycopg")
        if url.count("@") > 1:  # or an error would show the rest of the password, as the host or the database
            raise ValueError
        defaults = {name: value for name, value in CONNECTION_DEFAULTS.items() if name not in parsed.query}
        engine = create_engine(parsed.update_query_dict(defaults), isolation_level="READ COMMITTED", **OPTIONS)
    except ImportError:
        raise StartupError("PostgreSQL needs its driver: pip install 'psycopg[binary]'") from None
    except (ValueError, ArgumentError):
        form = "postgresql://USER:PASSWORD@HOST:PORT/NAME, with any other @ as %40"
        raise StartupError(f"The URL of --database can't be read. Write it as {form}.") from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        connection.execute(SESSION)
        connection.commit()

    return engine


def migrate(engine: Engine) -> None:
    """Run the migrations that the database lacks: all or none, and one gateway at a time."""
    with engine.begin() as connection:
        if _version(connection) == VERSION:
            return
        lock = "BEGIN IMMEDIATE" if engine.name == "sqlite" else f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"
        connection.exec_driver_sql(lock)
        from alembic import command, config, script  # late, since most starts need none of it

        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "gateway.database:migrations")
        known = [each.revision for each in script.ScriptDirectory.from_config(settings).walk_revisions()]
        if (found := _version(connection)) not in (None, *known):
            raise StartupError(
                f"The database has version {found} of Baton's tables, and this release knows only up to {VERSION}. "
                "Upgrade Baton, or name another --database."
            )
        command.upgrade(settings, VERSION)


@contextmanager
def reading(url: str) -> Iterator[Transaction]:
    """A transaction for a command, which must leave the database as it finds it."""
    engine = connect(url, writes=False)
    try:
        with engine.connect() as connection:
            _check_version(connection)
            yield Transaction(connection)
    except DBAPIError as error:
        raise StartupError(f"The database can't be read: {explain(error)}. Check --database.") from None
    finally:
        engine.dispose()


def _check_version(connection: Connection) -> None:
    """Refuse tables that are not this release's. Migrating them is for a gateway, since older ones may be running."""
    if (found := _version(connection)) is None:
        raise StartupError("The database has none of Baton's tables. Check --database.")
    if found != VERSION:
        raise StartupError(
            f"The database has version {found} of Baton's tables, and this release reads version {VERSION}. "
            "Use the release that its gateways run, or ask one of them with --url."
        )


def _version(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.execute(text(f"SELECT version_num FROM {VERSION_TABLE}")).scalar()


def explain(error: DBAPIError) -> str:
    """An error in one line. The driver's later lines may quote a row."""
    return " ".join(str(error.orig).partition("\n")[0].split()).rstrip(".")


def will_pass(engine: Engine, error: DBAPIError) -> bool:
    """Whether an error is an outage, and not a wrong password, name or file, which no waiting would mend."""
    if isinstance(error.orig, sqlite3.Error):
        return _is_busy(error.orig)
    import psycopg

    if not isinstance(error.orig, psycopg.OperationalError):
        return False
    is_full = "too many" in str(error.orig) or "slots are reserved" in str(error.orig)
    if error.statement or is_full or isinstance(error.orig, psycopg.errors.ConnectionTimeout):
        return True
    # A failure to connect has no code. But if the server takes connections, and still not ours, it has refused it.
    parameters: dict[str, Any] = dict(engine.dialect.create_connect_args(engine.url)[1], context=None)
    answer = psycopg.pq.PGconn.ping(psycopg.conninfo.make_conninfo(**parameters).encode())
    if answer in (psycopg.pq.Ping.REJECT, psycopg.pq.Ping.NO_RESPONSE):
        return True
    with suppress(DBAPIError), engine.connect():
        return True
    return False


def _is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
