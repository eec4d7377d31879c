"""Sample databases, which every later release must open: `python -m tests.release.samples` adds this version's.

Each is a dump of what a real gateway wrote, beside what its clients were told. A released sample never changes.
"""

import json
import re
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg

from gateway.config import SQLITE
from gateway.database.tables import VERSION
from tests.support.postgres import Postgres
from tests.support.scripted import ScriptedWorker
from tests.support.usage import ADMIN, complete, key, keyed_gateway

SAMPLES = Path(__file__).with_name("databases")
KEYS = {"ann": {}, "bob": {"requests_per_minute": 60, "tokens_per_minute": 9000, "tokens_per_month": 10**6}}
SAID = "Line one,\nand é"


def path_of(version, url):
    return SAMPLES / f"{version}.{url.partition(':')[0]}.sql"


def restore(version, url):
    """Fill an empty database, and return what the sample's gateway told its clients."""
    path = path_of(version, url)
    if url.startswith(SQLITE):
        with closing(sqlite3.connect(url.removeprefix(SQLITE))) as connection:
            connection.executescript(path.read_text(encoding="utf-8"))
    else:
        with psycopg.connect(url) as connection:
            connection.execute(path.read_text(encoding="utf-8"))
    return json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))


def dump(url, postgres):
    if url.startswith(SQLITE):
        with closing(sqlite3.connect(url.removeprefix(SQLITE))) as connection:
            return "".join(f"{line}\n" for line in connection.iterdump())
    text = subprocess.check_output([postgres.programs / "pg_dump", "--inserts", "--no-owner", url], encoding="utf-8")
    return re.sub(r"(?m)^(--.*|\\.*|SET .*|SELECT .*|)\n", "", text)  # its settings are those of one server's version


def record(url, worker, postgres):
    with keyed_gateway([worker], KEYS, "--database", url, "--database-timeout", 60) as server:
        for _ in range(2):
            complete(server, "bob", prompt="A start that the cache will keep. " * 4).raise_for_status()
        first = server.http.post("/v1/responses", json={"input": f"«{SAID}»"}, headers=key("ann")).json()
        body = {"input": "Again.", "previous_response_id": first["id"]}
        second = server.http.post("/v1/responses", json=body, headers=key("ann")).json()
        told = {"rows": server.http.get("/admin/usage", headers=ADMIN).json()["rows"], "responses": [first, second]}
    path = path_of(VERSION, url)
    path.write_text(dump(url, postgres), encoding="utf-8")
    path.with_suffix(".json").write_text(json.dumps(told) + "\n", encoding="utf-8")


if __name__ == "__main__":
    if any(SAMPLES.glob(f"{VERSION}.*")):
        sys.exit(f"Version {VERSION} has its samples. A change to the format needs a migration, and a new version.")
    SAMPLES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, Postgres() as server, ScriptedWorker() as scripted:
        for each in (f"{SQLITE}{folder}/baton.db", server.new_database()):
            record(each, scripted, server)
