"""The supervisor's children: `python -m workers plan` and `python -m workers run`.

Each reads one line of JSON from standard input, which keeps the secret off its command line, and reports in lines
of JSON on standard output. It dies with its supervisor.
"""

import ctypes
import os
import signal
import sys
import threading
from typing import Any

import orjson

from workers.main import start
from workers.plan import plan
from workers.protocol.errors import StartupError
from workers.protocol.logs import configure_logging
from workers.protocol.settings import Launch, ModelSettings
from workers.protocol.transport import GRACE_SECONDS, listen

PR_SET_PDEATHSIG = 1


def main(job: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole terminal; the supervisor decides
    # systemd sends SIGTERM to the gateway and its workers together, and answers get the gateway's grace time.
    signal.signal(signal.SIGTERM, lambda *_: threading.Timer(GRACE_SECONDS + 1, os._exit, [0]).start())
    reports = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever a library prints must not pass for a report

    def report(**fields: Any) -> None:
        try:
            reports.write(orjson.dumps(fields) + b"\n")
        except OSError:
            os._exit(1)  # the supervisor has died

    configure_logging()
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    orders = orjson.loads(line)
    _die_with_supervisor()
    try:
        if job == "plan":
            launches = plan([ModelSettings.model_validate(each) for each in orders["models"]])
            report(launches=[launch.model_dump(mode="json") for launch in launches])
        else:
            listener = listen("127.0.0.1", 0)
            report(port=listener.getsockname()[1])
            start(Launch.model_validate(orders["launch"]), listener, orders["secret"]).engine.run()
    except StartupError as error:
        report(error=str(error))


def _die_with_supervisor() -> None:
    """Its end of our standard input closes however it dies. On Linux the kernel helps, even if we are frozen."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def wait() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=wait, name="lifeline", daemon=True).start()


if __name__ == "__main__":
    main(sys.argv[1])
