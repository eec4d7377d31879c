"""Child processes: the one way in which Baton starts one, and the way the two talk.

A child is `python -m MODULE`. It reads lines of JSON from standard input, which keeps secrets off its command line,
and reports in lines of JSON on standard output. `import gateway` comes through here, so this needs only the standard
library.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol, Self

from workers.common.errors import StartupError

PR_SET_PDEATHSIG = 1
EXIT_CHECK_MS = 100


class ChildExited(Exception):
    """The child ended without the report that was awaited."""

    def __init__(self, code: int) -> None:
        super().__init__(f"signal {-code}" if code < 0 else f"exit code {code}")
        self.code = code  # negative for a signal


class Process(Protocol):
    """The part of a Popen that a fork server's fork has too."""

    pid: int

    @property
    def stdin(self) -> IO[bytes] | None: ...
    @property
    def stdout(self) -> IO[bytes] | None: ...
    @property
    def stderr(self) -> IO[bytes] | None: ...
    def poll(self) -> int | None: ...
    def wait(self, timeout: float | None = None) -> int: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


class Child:
    """A child process, as its parent sees it. The methods block, and any thread may stop it."""

    def __init__(
        self,
        module: str,
        *args: str,
        env: Mapping[str, str] | None = None,
        pipe_log: bool = False,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """With `pipe_log`, the caller must read and close `process.stderr`. Otherwise the child shares ours."""
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *args],  # -P, or a folder in the current directory could pass for ours
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if pipe_log else None,
            env=_environment(env or {}),
            pass_fds=pass_fds,
        )
        self._attach(process)

    @classmethod
    def of(cls, process: Process) -> Self:
        """The child that a running process is."""
        child = cls.__new__(cls)
        child._attach(process)
        return child

    def _attach(self, process: Process) -> None:
        assert process.stdin is not None and process.stdout is not None
        self.process = process
        self._input, self._reports = process.stdin, process.stdout
        self._reading = threading.Lock()
        self._unread = bytearray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def send(self, message: bytes) -> None:
        """Write one message, which is JSON on one line."""
        with contextlib.suppress(OSError):  # it has ended, and `receive` will say how
            self._input.write(message + b"\n")
            self._input.flush()

    def receive(self) -> dict[str, Any]:
        """The next report. Raises StartupError if that is an error, and ChildExited if there is none."""
        with self._reading:
            while b"\n" not in self._unread:
                if not (data := self._read()):
                    self._reports.close()
                    raise ChildExited(self.process.wait())
                self._unread += data
            line, _, self._unread = self._unread.partition(b"\n")
        report: dict[str, Any] = json.loads(line)
        if "error" in report:
            raise StartupError(report["error"])
        return report

    def ask(self, message: bytes) -> dict[str, Any]:
        self.send(message)
        return self.receive()

    def stop(self) -> None:
        """Kill it, and wait for its end. It may be called twice."""
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self._input.close()
        with self._reading:  # a reader soon sees the end
            self._reports.close()

    def _read(self) -> bytes:
        """More of its reports, or nothing once it has ended. Its pipe can't tell that, since a fork may hold it."""
        if self._reports.closed:
            return b""
        if sys.platform != "win32":  # which has no forks
            pipe = select.poll()
            pipe.register(self._reports, select.POLLIN)
            while not pipe.poll(EXIT_CHECK_MS):
                if self.process.poll() is not None and not pipe.poll(0):
                    return b""
        return os.read(self._reports.fileno(), 2**16)


class Parent:
    """The parent process, as a child sees it. Make this first, since it takes over standard output."""

    def __init__(self) -> None:
        self._reports = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # whatever a library prints must not pass for a report

    def receive(self) -> Any:
        """The next message, or None if the parent has gone."""
        line = sys.stdin.buffer.readline()
        return json.loads(line) if line.endswith(b"\n") else None

    def report(self, **fields: Any) -> None:
        try:
            self._reports.write(json.dumps(fields).encode() + b"\n")
            self._reports.flush()
        except OSError:
            os._exit(1)  # the parent has died

    def exit_with_pipe(self) -> None:
        """Exit when the parent's end of standard input closes, as it does however it dies. No message can follow."""

        def watch() -> None:
            while os.read(0, 1):
                pass
            os._exit(1)

        def begin() -> None:
            threading.Thread(target=watch, name="lifeline", daemon=True).start()

        begin()
        if hasattr(os, "register_at_fork"):  # a fork that outlived this process would keep its memory and sockets
            os.register_at_fork(after_in_child=begin)

    def exit_with_thread(self) -> None:
        die_with_thread()

    def exit_with_process(self, pid: int) -> None:
        """Exit when `pid` is the parent no more. A fork of it, such as a data loader's, can keep the pipe open."""

        def watch() -> None:
            while os.getppid() == pid:
                time.sleep(0.5)
            os._exit(1)

        if sys.platform != "win32":
            threading.Thread(target=watch, name="orphan check", daemon=True).start()


def die_with_thread() -> None:
    """Have Linux kill this process, even a frozen one, when the thread that started it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _environment(added: Mapping[str, str]) -> dict[str, str]:
    environment = {**os.environ, **added}
    root = Path(__file__).parents[2]
    paths = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]
    if (root / "pyproject.toml").exists() and str(root) not in paths:  # a clone, perhaps found only through sys.path
        environment["PYTHONPATH"] = os.pathsep.join([str(root), *paths])
    return environment
