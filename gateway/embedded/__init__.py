"""`from gateway import serve`: a server for a notebook or a test.

It runs in a process of its own, so the caller's event loop, threads and signal handlers are left alone. Every
import of `gateway` comes through here, so this needs only the standard library.
"""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from collections import deque
from typing import Any, Self

from workers.common.child import Child, ChildExited
from workers.common.errors import StartupError

LOG_LINES = 2000
STOP_SECONDS = 15  # beyond `shutdown_timeout`, before the server is killed

_READY = re.compile(r"Baton is ready at (http://\S+)/v1")


def serve(model: str | os.PathLike[str] | None = None, *, verbose: bool = False, **settings: Any) -> "Server":
    """Start a server and wait until it is ready, or raise StartupError.

        with serve("HuggingFaceTB/SmolLM2-135M-Instruct", max_context=1024) as server:
            client = OpenAI(base_url=server.base_url, api_key="none")

    `settings` are the flags of `baton serve`, with underscores. The port is a free one unless you choose it.
    `verbose` copies the server's log to standard error.
    """
    given = {name: value for name, value in {"model": model, **settings}.items() if value is not None}
    return Server({"port": 0, "shutdown_timeout": 0} | given, verbose)


class Server:
    """A running server. It ends with `stop`, with its `with` block, or with this Python, however that ends."""

    def __init__(self, settings: dict[str, Any], verbose: bool) -> None:
        self.url = ""  # where the console is
        self._settings = settings
        self._lines: deque[str] = deque(maxlen=LOG_LINES)
        self._settled = threading.Event()  # it is ready, or has ended
        message = _as_json(settings).encode()
        self._child = Child("gateway.embedded", str(os.getpid()), env={"PYTHONIOENCODING": "utf-8"}, pipe_log=True)
        self._process = self._child.process
        self._reader = threading.Thread(target=self._read, args=[verbose], name="baton log", daemon=True)
        try:
            self._reader.start()
            self._start(message)
        except BaseException:  # Ctrl-C too
            self._process.kill()
            self.stop()
            raise

    @property
    def base_url(self) -> str:
        """The address for an OpenAI client."""
        return f"{self.url}/v1"

    @property
    def log(self) -> str:
        """The last lines that the server wrote."""
        return "".join(self._lines.copy())

    def stop(self) -> None:
        """Stop the server, and return once it has ended. It may be called twice."""
        try:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(float(self._settings["shutdown_timeout"]) + STOP_SECONDS if self.url else None)
        finally:
            self._child.stop()  # its workers die with it
        self._reader.join(STOP_SECONDS)  # the workers hold the same pipe, so this waits for them

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Baton at {self.base_url}{'' if self._process.poll() is None else ', stopped'}>"

    def _start(self, message: bytes) -> None:
        self._child.send(message)
        self._settled.wait()
        if not self.url:
            try:
                self._child.receive()  # its only report is why it failed
            except ChildExited as exited:
                tail = "".join(list(self._lines)[-20:])
                ended = f"The server ended with code {exited.code} before it was ready. Its log ends:\n{tail}"
                raise StartupError(ended) from None

    def _read(self, verbose: bool) -> None:
        assert self._process.stderr is not None
        with io.TextIOWrapper(self._process.stderr, "utf-8", "replace") as lines:
            for line in lines:
                self._lines.append(line)
                if verbose:
                    with contextlib.suppress(OSError, ValueError):  # a closed stream must not block the server
                        sys.stderr.write(line)
                if not self.url and (ready := _READY.search(line)):
                    self.url = ready[1]
                    self._settled.set()
        self._settled.set()


def _as_json(settings: dict[str, Any]) -> str:
    for name, value in settings.items():
        try:
            json.dumps(value, default=os.fspath)
        except TypeError:
            kinds = "text, a path, a number, a list or a dict"
            raise StartupError(f"`{name}` takes what the config file does: {kinds}.") from None
    return json.dumps(settings, default=os.fspath)
