"""What reaches a database and a disk, for how long, and which databases are refused."""

import asyncio
import json
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner

from gateway.access.keys import Keys
from gateway.cli.main import main
from gateway.cli.usage import usage
from gateway.config import ServerSettings
from gateway.database.client import Database, usage_file
from gateway.database.tables import VERSION
from gateway.requests.keeper import ResponseKeeper
from gateway.requests.records import Records
from gateway.requests.store import StoredResponse
from tests.deploy.containers import free_ports
from tests.release.samples import restore
from tests.support.models import save_tiny
from tests.support.postgres import PASSWORD
from tests.support.servers import Server, baton, environment, eventually
from tests.support.usage import ADMIN, billed, complete, key, keyed_gateway, total

PRIVATE = "marmalade"
KEYS = {"ann": {}, "bob": {}, "few": {"requests_per_minute": 1}, "spent": {"tokens_per_month": 5}}


def respond(server, name="ann", padding=0):
    body = {"input": f"«{PRIVATE}»", "metadata": {"padding": "x" * padding}}
    return server.http.post("/v1/responses", json=body, headers=key(name)).raise_for_status().json()


def is_stored(server, reply, name="ann"):
    return server.http.get(f"/v1/responses/{reply['id']}", headers=key(name)).is_success


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_everything_outlives_a_restart_and_a_kill(worker, database_url):
    def start():
        return keyed_gateway([worker], KEYS, "--database", database_url, "--database-timeout", 60)

    with start() as server:
        made = respond(server)
        assert complete(server, "few").is_success and complete(server, "spent").is_success
        replies = [complete(server, "bob")]
        server.process.terminate()
        assert server.process.wait() == 0
    with start() as server:
        assert complete(server, "few").status_code == complete(server, "spent").status_code == 429
        assert is_stored(server, made)
        replies.append(complete(server, "bob"))
        read = ["--database", database_url, "--key", "bob", "--json"]
        eventually(lambda: json.loads(CliRunner().invoke(usage, read).stdout)["total"] == billed(*replies))
    assert json.loads(CliRunner().invoke(usage, read).stdout)["total"] == billed(*replies)


def test_past_the_size_limit_the_key_that_holds_most_loses_its_oldest(worker, database_url):
    flags = "--database", database_url, "--database-timeout", 60, "--response-store-size", "100kB"
    with keyed_gateway([worker], KEYS, *flags) as server:
        first = respond(server, padding=20_000)
        others = [respond(server, "bob", 20_000) for _ in range(8)]
        assert not respond(server, padding=100_000)["store"]
        assert is_stored(server, first)
        assert [is_stored(server, each, "bob") for each in others] == [False] * 5 + [True] * 3


def test_a_response_expires_and_leaves_the_file(worker, tmp_path):
    with keyed_gateway([worker], KEYS, "--database", f"sqlite:///{tmp_path}/a.db", "--response-ttl", 2) as server:
        made = respond(server)
        eventually(lambda: PRIVATE.encode() in on_disk(tmp_path))
        eventually(lambda: not is_stored(server, made))
        with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
            eventually(lambda: connection.execute("SELECT count(*) FROM baton_responses").fetchone() == (0,))
        server.process.terminate()
        server.process.wait()
    assert PRIVATE.encode() not in on_disk(tmp_path)


def test_responses_can_stay_in_memory_where_they_expire_too_and_a_reload_cannot_move_them(worker, tmp_path):
    settings = f'database = "sqlite:///{tmp_path}/a.db"\nresponses_in_memory = true\n'
    (config := tmp_path / "baton.toml").write_text(settings)
    with keyed_gateway([worker], KEYS, "--config", config) as server:
        made = respond(server)
        assert is_stored(server, made) and total(server, "ann")["requests"] == 1
        assert b"scripted" in on_disk(tmp_path) and PRIVATE.encode() not in on_disk(tmp_path)
        config.write_text(f"{settings}response_ttl = 0.001")
        assert server.http.post("/admin/reload", headers=ADMIN).is_success and not is_stored(server, made)
        config.write_text(settings.replace("a.db", "b.db"))
        refusal = server.http.post("/admin/reload", headers=ADMIN).text
        assert "`database` can't change" in refusal and "a.db" not in refusal


def test_what_was_stored_before_responses_moved_to_memory_still_expires(worker, tmp_path):
    restore(VERSION, url := f"sqlite:///{tmp_path}/a.db")
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        assert connection.execute("SELECT count(*) FROM baton_responses").fetchone() > (0,)
        with keyed_gateway([worker], KEYS, "--database", url, "--responses-in-memory", "--response-ttl", 1):
            eventually(lambda: connection.execute("SELECT count(*) FROM baton_responses").fetchone() == (0,))


def test_behind_a_write_that_is_overdue_no_reply_waits(tmp_path):
    async def store_two():
        settings = ServerSettings(database_timeout=0.05)
        keeper = ResponseKeeper(lambda: settings, Database(f"sqlite:///{tmp_path}/a.db"))  # not run, so stuck
        keeper.put("ann", "first", StoredResponse(b"{}", (), ()))
        await asyncio.gather(keeper.saved("first"), asyncio.sleep(0.06))
        keeper.put("ann", "second", StoredResponse(b"{}", (), ()))
        waiting = asyncio.create_task(keeper.saved("second"))
        await asyncio.sleep(0)
        assert waiting.done()

    asyncio.run(store_two())


def test_a_user_with_no_home_gets_no_folder_called_tilde(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for name in "HOME", "XDG_DATA_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    records = Records(ServerSettings(), ServerSettings, Keys(), usage_file())
    asyncio.run(records.open())
    assert "no home folder" in caplog.text and records.ledger.database is None and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_serve_keeps_only_usage_in_a_private_file_that_the_command_finds(tmp_path, monkeypatch):
    save_tiny(tmp_path / "model")
    env = {"XDG_DATA_HOME": str(data := tmp_path / "data")}
    with Server(
        "serve", tmp_path / "model", "--name", "tiny", "--devices", "cpu", env=env, fork_workers=True
    ) as server:
        said = server.post("/v1/responses", input=PRIVATE, max_output_tokens=4)["usage"]
        served = json.loads(baton("usage", "--url", server.url, "--json").stdout)["rows"]
        assert PRIVATE.encode() not in on_disk(data)
        assert {stat.S_IMODE(path.stat().st_mode) for path in data.rglob("*")} == {0o700, 0o600}
    assert [(row["key"], row["model"], row["prompt_tokens"]) for row in served] == [("", "tiny", said["input_tokens"])]
    monkeypatch.setattr(next(each for each in usage.params if each.name == "url"), "default", server.url)  # now closed
    done = CliRunner().invoke(usage, ["--json"], env=env | {"BATON_URL": None, "BATON_DATABASE": None})
    assert json.loads(done.stdout)["rows"] == served and f"this is from {data}/baton/usage.db" in done.stderr


@pytest.mark.slow
def test_serve_starts_where_it_cannot_write_and_a_gateway_never_tries(worker, tmp_path):
    save_tiny(tmp_path / "model")
    (tmp_path / "file").touch()
    env = {"XDG_DATA_HOME": str(tmp_path / "file")}
    with Server("serve", tmp_path / "model", "--devices", "cpu", env=env, fork_workers=True) as server:
        assert "Usage is kept in memory only. Cannot create" in server.log
        assert billed(complete(server, "")) == total(server, "")
    with Server("gateway", "--worker", worker.url, env={"XDG_DATA_HOME": str(tmp_path / "data")}) as server:
        assert billed(complete(server, "")) == total(server, "")
        assert "--database" in server.http.get("/v1/usage").json()["warning"]
    assert not (tmp_path / "data").exists()


def test_a_database_that_no_waiting_would_mend_is_refused_without_its_password(worker, postgres, tmp_path):
    (tmp_path / "notes.txt").write_text(notes := "These are notes, and no database.\n" * 9)
    complaints = {
        f"mysql://baton:{PASSWORD}@127.0.0.1:{postgres.port}/baton": "write sqlite:///PATH",
        "sqlite:///:memory:": "or none",
        f"sqlite:///{tmp_path}/missing/a.db": "four slashes",
        f"sqlite:///{tmp_path}/notes.txt": "file is not a database",
        postgres.url().replace(PASSWORD, f"{PASSWORD}2"): "password authentication failed",
        postgres.url().replace(PASSWORD, f"a@{PASSWORD}"): "%40",
        postgres.url().replace(PASSWORD, f"a@127.0.0.1:{postgres.port}/{PASSWORD}"): "%40",
        postgres.url("absent"): '"absent" does not exist',
        postgres.url() + "?sslmod=require": "sslmod",
    }
    for url, complaint in complaints.items():
        done = baton("gateway", "--worker", worker.url, "--port", 0, "--database", url)
        assert done.returncode == 1 and complaint in done.stderr, done.stderr
        assert PASSWORD not in done.stderr and "Traceback" not in done.stderr and "is ready" not in done.stdout
    assert (tmp_path / "notes.txt").read_text() == notes


@pytest.mark.parametrize("url", ["sqlite:///{0}/absent.db", "postgresql://baton@127.0.0.1:{1}/baton"])
def test_the_command_reads_no_database_that_is_not_there(url, tmp_path):
    done = CliRunner().invoke(main, ["usage", "--database", url.format(tmp_path, *free_ports(1))])
    assert done.exit_code == 1 and "Check --database" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("table", "complaint"), [("recipes", "none of Baton's"), ("baton_version", "version 0")])
def test_the_command_changes_no_database_that_it_reads(table, complaint, tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.execute(f"CREATE TABLE {table} AS SELECT '0' AS version_num")
    before = on_disk(tmp_path)
    done = CliRunner().invoke(main, ["usage", "--database", f"sqlite:///{tmp_path}/a.db"])
    assert on_disk(tmp_path) == before
    assert done.exit_code == 1 and complaint in done.stderr


def test_the_libraries_load_only_for_a_database_and_the_driver_is_optional(postgres):
    code = f"""if True:
        import sys
        from gateway.cli.main import main
        assert not {{"sqlalchemy", "alembic", "psycopg"}} & sys.modules.keys()
        sys.modules["psycopg"] = None
        main(["usage", "--database", "{postgres.url()}"])
    """
    done = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True, text=True)
    assert done.stderr == "Error: PostgreSQL needs its driver: pip install 'psycopg[binary]'\n"
