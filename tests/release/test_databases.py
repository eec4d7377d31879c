"""Every version of the stored format still opens, and one from a later release is left alone."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gateway.database import engine
from gateway.database.tables import VERSION, VERSION_TABLE, metadata
from tests.release.samples import KEYS, SAID, dump, restore
from tests.support.scripted import ScriptedWorker
from tests.support.servers import baton
from tests.support.usage import ADMIN, complete, key, keyed_gateway

VERSIONS = range(1, int(VERSION) + 1)


@pytest.fixture(scope="module")
def worker():
    with ScriptedWorker() as worker:
        yield worker


@pytest.fixture
def database(database_url):
    yield (opened := engine.connect(database_url))
    opened.dispose()


@pytest.mark.parametrize("version", VERSIONS)
def test_a_gateway_goes_on_from_each_sample(version, database_url, worker):
    told = restore(version, database_url)
    flags = "--database", database_url, "--database-timeout", 60, "--response-ttl", 1e10
    with keyed_gateway([worker], KEYS, *flags) as server:
        days = {"since": told["rows"][0]["day"], "until": told["rows"][-1]["day"]}
        assert server.http.get("/admin/usage", params=days, headers=ADMIN).json()["rows"] == told["rows"]
        for response in told["responses"]:
            found = server.http.get(f"/v1/responses/{response['id']}", headers=key("ann")).json()
            assert found.items() >= response.items()
        body = {"input": "Once more.", "previous_response_id": response["id"]}
        reply = server.http.post("/v1/responses", json=body, headers=key("ann")).json()
        assert reply["output"][0]["content"][0]["text"] == SAID  # which only the first turn's input has marked
        assert complete(server, "bob").is_success and "The database is out" not in server.log


@pytest.mark.parametrize("version", [None, *VERSIONS])
def test_the_migrations_end_at_the_tables_that_the_code_uses(version, database_url, database):
    if version:
        restore(version, database_url)
    engine.migrate(database)
    with database.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert (context.get_current_revision(), compare_metadata(context, metadata)) == (VERSION, [])


def test_a_later_releases_database_is_refused_and_unchanged(database_url, database, worker, request):
    postgres = request.getfixturevalue("postgres") if database.name == "postgresql" else None
    restore(VERSION, database_url)
    with database.begin() as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '999'")
    before = dump(database_url, postgres)
    done = baton("gateway", "--worker", worker.url, "--port", 0, "--database", database_url)
    assert done.returncode == 1 and "version 999" in done.stderr and "Upgrade Baton" in done.stderr
    assert dump(database_url, postgres) == before
