"""Starts `python -m MODULE` by forking a template, a process that has done the module's imports and nothing else.

Imports are nearly all of a start. A fork has its own pid, arguments, variables and streams, and runs the module's real
main. But it is no child of the process that asked for it, and its variables come too late for imports to read them.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

IMPORTS = {
    "gateway": "import gateway.cli.main, gateway.database.engine; from transformers import PreTrainedTokenizerFast",
    "workers": "import workers.server.main, workers.model.startup",
    "tests.support.alphabet": "import tests.support.alphabet",
    "tests.support.scripted": "sys.modules['torch'] = None; import tests.support.scripted",
}
READ_EARLY = ("PYTHON", "LD_", "HF_", "OMP_", "TRANSFORMERS_", "WITH_EXTRAS")  # by Python, or by imports
WORKERS_VARIABLE = "WORKERS_TEMPLATE"  # the address of the one from which a gateway forks its workers


class Templates(ExitStack):
    """The templates of one test session. Each starts when it is first asked for."""

    def __init__(self, env):
        super().__init__()
        self._env, self._addresses, self._lock = env, {}, threading.Lock()
        self._folder = self.enter_context(tempfile.TemporaryDirectory())

    def suit(self, module, env):
        early = [{name: each[name] for name in each if name.startswith(READ_EARLY)} for each in (env, self._env)]
        return module in IMPORTS and early[0] == early[1]

    def address(self, module):
        with self._lock:
            if module not in self._addresses:
                self._addresses[module] = self._start(module)
        return self._addresses[module]

    def _start(self, module):
        with socket.create_server(address := f"{self._folder}/{module}", family=socket.AF_UNIX) as listener:
            command = [sys.executable, "-m", __name__, module, str(listener.fileno())]
            env = self._env | {"CUDA_VISIBLE_DEVICES": "-1"}  # CUDA doesn't survive a fork
            self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=env, pass_fds=[listener.fileno()]))
        return address


class Fork(subprocess.Popen):
    """A Popen whose process comes from the template at `address`."""

    def __init__(self, address, command, **options):
        self._address, self._lock = address, threading.Lock()
        super().__init__(command, **options)

    def _execute_child(self, command, _executable, _preexec, _close_fds, _pass_fds, _cwd, env, *rest):
        pipes = stdin, _, _, stdout, _, stderr = rest[3:9]
        self._link = socket.socket(socket.AF_UNIX)
        self._link.connect(self._address)
        streams = [usual if given == -1 else given for usual, given in enumerate([stdin, stdout, stderr])]
        socket.send_fds(self._link, [b" "], streams)
        self._link.sendall(json.dumps([command[command.index("-m") + 1 :], env]).encode() + b"\n")
        self._close_pipe_fds(*pipes)
        self.pid = self._receive()

    def _receive(self):
        return int(self._link.recv(16, socket.MSG_WAITALL))

    def poll(self, seconds=0):
        with self._lock:
            if self.returncode is None and select.select([self._link], [], [], seconds)[0]:
                self.returncode = self._receive()
                self._link.close()
        return self.returncode

    def _wait(self, timeout):
        for _ in range(sys.maxsize if timeout is None else 1 + int(timeout / 0.05)):
            if self.poll(0.05) is not None:
                return self.returncode
        raise subprocess.TimeoutExpired(self.args, timeout)


def serve(listener):
    """Returns only in a fork, with what it is to run. The template itself ends with its standard input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while select.select([0, listener], [], [])[0] == [listener]:
        with listener.accept()[0] as link:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return fork_and_report(link)
    os._exit(0)


def fork_and_report(link):
    """Returns only in the fork. Its parent stays to send its pid, and then its exit code."""
    _, streams, _, _ = socket.recv_fds(link, 1, 3)
    with link.makefile() as lines:
        arguments, env = json.loads(lines.readline())
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        with suppress(ConnectionError):
            link.sendall(b"%16d" % pid)
            link.sendall(b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    return arguments, env


def fork_workers(address):
    """Have this gateway take its planner and its workers from a template too."""
    from workers.common import child

    def popen(command, **options):
        return Fork(address, command, **options) if "workers" in command else subprocess.Popen(command, **options)

    child.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": popen})


def main(module, descriptor):
    gc.disable()
    exec(IMPORTS[module])
    if module.startswith("tests."):
        del sys.modules[module]  # it will run again, as __main__
    gc.freeze()
    gc.enable()
    sys.argv[:], env = serve(socket.socket(fileno=int(descriptor)))
    os.environ.clear()
    os.environ.update(env)
    if address := os.environ.pop(WORKERS_VARIABLE, None):
        fork_workers(address)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
