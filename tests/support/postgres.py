"""A real PostgreSQL on loopback, and a relay in front of it that can be made to fail."""

import itertools
import os
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg

from tests.support.programs import program
from tests.support.servers import eventually

PASSWORD = "s3cret-of-the-database"


class Postgres(ExitStack):
    """`with Postgres() as server` starts one, with no databases of Baton's yet."""

    def __init__(self, password=PASSWORD):
        super().__init__()
        debians = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), reverse=True)  # not on PATH
        self.programs = Path(program("initdb", *debians)).resolve().parent
        self._password = password
        self._names = (f"baton{number}" for number in itertools.count())

    def __enter__(self):
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._options = {"cwd": self._folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        (self._folder / "password").write_text(self._password)
        if os.geteuid() == 0:  # as whom it refuses to run
            self._options |= {"user": 65534, "group": 65534, "extra_groups": []}
            for path in (self._folder, self._folder / "password"):
                os.chown(path, 65534, 65534)
        flags = "--username=baton", "--pwfile=password", "--auth=password", "--no-sync", "--no-locale", "-E", "UTF8"
        subprocess.run([self.programs / "initdb", *flags, "data"], check=True, **self._options)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.callback(self.stop)
        self.start()
        return self

    def start(self):
        flags = "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"
        self._process = subprocess.Popen([self.programs / "postgres", *flags], **self._options)
        eventually(lambda: self._process.poll() is not None or self._answers())
        assert self._process.poll() is None

    def stop(self):
        """As abruptly as it can be without leaving processes behind."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def url(self, name="postgres"):
        return f"postgresql://baton:{self._password}@127.0.0.1:{self.port}/{name}"

    def new_database(self, name=None):
        name = name or next(self._names)
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True


class Relay(ExitStack):
    """Passes connections on to a database's URL. Clearing `flowing` freezes them all, and `url` is its own."""

    def __init__(self, url):
        super().__init__()
        self._port = int(url.rpartition(":")[2].partition("/")[0])
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.url = url.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")
        self.flowing = threading.Event()
        self.flowing.set()
        self.losing_commit = threading.Event()  # while set, the next commit succeeds and its connection breaks
        self.callback(self.flowing.set)
        self.callback(_hang_up, self._listener)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self.enter_context(self._listener.accept()[0])
                server = self.enter_context(socket.create_connection(("127.0.0.1", self._port)))
                self.callback(_hang_up, client, server)
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_reply):
        has_inserted = False
        with suppress(OSError):
            while data := source.recv(2**16):
                self.flowing.wait()
                has_inserted |= is_reply and b"INSERT 0 1" in data and self.losing_commit.is_set()
                if has_inserted and b"COMMIT" in data:
                    self.losing_commit.clear()
                    break
                target.sendall(data)
        _hang_up(source, target)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
