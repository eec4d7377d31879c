"""The supervisor's children: `python -m workers plan` and `python -m workers run`.

Each reads one line of JSON from standard input, which keeps the secret off its command line, and reports in lines
of JSON on standard output. It dies with its supervisor.
"""

import ctypes
import gc
import math
import os
import signal
import sys
import threading
from typing import Any

import orjson

from workers.app import WorkerApp
from workers.main import start
from workers.plan import replan
from workers.protocol.errors import StartupError
from workers.protocol.launch import Launch, PlanRequest
from workers.protocol.logs import configure_logging
from workers.protocol.transport import listen

PR_SET_PDEATHSIG = 1


def main(job: str) -> None:
    for name in ("SIGINT", "SIGHUP"):  # these reach the whole terminal, and the supervisor decides
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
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
            gc.disable()  # it is mostly imports, and soon over
            report(**replan(PlanRequest.model_validate(orders)).model_dump(mode="json"))
        else:
            launch = Launch.model_validate(orders["launch"])
            app = WorkerApp(launch.settings, orders["secret"])
            app.drain.on_signals(grace=math.inf)  # the supervisor keeps the time, which a reload may change
            listener = listen("127.0.0.1", 0)
            report(port=listener.getsockname()[1])
            start(launch, listener, app).engine.run()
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
