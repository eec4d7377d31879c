"""A process that has done a worker's imports, and starts workers as forks of itself. Linux only.

Imports are most of a small model's start. The server holds no weights and no GPU, and its forks share its pages.
Each request brings three descriptors: the fork's standard input and output, and a link for its pid and its exit code.
"""

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping

from workers.common.child import Child, die_with_thread

NUMBER = struct.Struct("i")
LONGEST_REQUEST = 2**16


class Fork:
    """A fork as the server's parent sees it, with what `Child` needs of a Popen."""

    pid: int
    stderr = None

    def __init__(self, stdin: int, stdout: int, link: int) -> None:
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self.returncode: int | None = None
        self._link = os.fdopen(link, "rb", buffering=0)
        self._reading = threading.Lock()

    def wait_for_pid(self) -> bool:
        """Returns False if the server has ended instead."""
        if (pid := self._read()) is None:
            for stream in (self.stdin, self.stdout, self._link):
                stream.close()
            return False
        self.pid = pid
        return True

    def poll(self) -> int | None:
        with self._reading:
            if self.returncode is None:
                news = select.poll()
                news.register(self._link, select.POLLIN)
                if news.poll(0):
                    code = self._read()
                    self.returncode = -signal.SIGKILL if code is None else code  # it has died with its server
                    self._link.close()
            return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired("a fork", timeout)
            time.sleep(0.01)
        return code

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _read(self) -> int | None:
        data = self._link.read(NUMBER.size)
        return NUMBER.unpack(data)[0] if data else None


class ForkServer:
    """The server, as its parent sees it: `python -m MODULE JOB DESCRIPTOR`, which must call `serve_forks`."""

    def __init__(self, module: str, job: str, env: Mapping[str, str]) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.child = Child(module, job, str(theirs.fileno()), env=env, pass_fds=[theirs.fileno()])

    def fork(self, request: bytes) -> Child | None:
        """A new fork, or None if the server has ended. It blocks while the server imports."""
        (stdin, to_stdin), (from_stdout, stdout), (from_link, link) = os.pipe(), os.pipe(), os.pipe()
        with contextlib.suppress(OSError):  # it has ended, as the link will say
            socket.send_fds(self._requests, [request], [stdin, stdout, link])
        for descriptor in (stdin, stdout, link):
            os.close(descriptor)
        fork = Fork(to_stdin, from_stdout, from_link)
        return Child.of(fork) if fork.wait_for_pid() else None

    def stop(self) -> None:
        """End it, and so its forks."""
        self.child.stop()
        self._requests.close()


def serve_forks(descriptor: int, prepare: Callable[[bytes], None]) -> None:
    """Call `prepare` with each request, and fork. It returns only in a fork. The server must start no thread."""
    die_with_thread()
    os.dup2(2, 1)  # nobody reads its standard output
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, and the forks need time to drain
    links: dict[int, int] = {}  # by pid

    def reap(*_: object) -> None:
        for pid in list(links):
            with contextlib.suppress(ChildProcessError):  # a nested call has seen to it
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    _tell(links[pid], os.waitstatus_to_exitcode(status))
                    os.close(links.pop(pid))

    signal.signal(signal.SIGCHLD, reap)
    with socket.socket(fileno=descriptor) as requests:
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, LONGEST_REQUEST, 3)
            if not descriptors:
                os._exit(0)
            stdin, stdout, link = descriptors
            prepare(request)
            sys.stdout.flush()  # or a fork would write it among its reports
            if not (pid := os.fork()):
                break
            _tell(link, pid)
            links[pid] = link
            os.close(stdin)
            os.close(stdout)
            reap()  # it may have ended before it was listed

    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    os.dup2(stdin, 0)
    os.dup2(stdout, 1)
    for each in (*descriptors, *links.values()):
        os.close(each)


def _tell(link: int, number: int) -> None:
    with contextlib.suppress(OSError):  # nobody waits for this fork any more
        os.write(link, NUMBER.pack(number))
