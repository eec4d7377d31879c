"""The supervisor's children, `python -m workers plan`, `run` and `fork`, and a worker's, `rank`.

Each dies with its parent. `fork` is a fork server, each of whose forks goes on as `run`.
"""

import gc
import math
import signal
import sys
from typing import Any

from workers.common.child import Parent
from workers.common.errors import StartupError
from workers.common.logs import configure_logging
from workers.protocol.launch import Launch, PlanRequest


def main(job: str) -> None:
    for name in ("SIGINT", "SIGHUP"):  # these reach the whole terminal, and the supervisor decides
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    configure_logging()
    if job == "fork":
        _fork(int(sys.argv[2]))
        job = "run"
    parent = Parent()
    if (message := parent.receive()) is None:
        return
    parent.exit_with_thread()
    parent.exit_with_pipe()
    try:
        {"plan": _plan, "run": _run, "rank": _rank}[job](message, parent)
    except StartupError as error:
        parent.report(error=str(error))


# Each job imports only what it needs, since a start waits for one job after another.


def _plan(message: Any, parent: Parent) -> None:
    gc.disable()  # it is mostly imports, and soon over
    from workers.plan import plan_workers

    parent.report(**plan_workers(PlanRequest.model_validate(message)).model_dump(mode="json"))


def _fork(descriptor: int) -> None:
    from workers.common.fork_server import serve_forks
    from workers.server.preload import leave_bad_fork, preload

    serve_forks(descriptor, preload)
    leave_bad_fork()


def _run(message: Any, parent: Parent) -> None:
    from workers.common.transport import listen
    from workers.server.app import WorkerApp
    from workers.server.main import start

    launch = Launch.model_validate(message["launch"])
    app = WorkerApp(launch.settings, message["secret"], supervised=True)
    app.drain.on_signals(grace=math.inf)  # the supervisor keeps the time, which a reload may change
    listener = listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    start(launch, listener, app)
    parent.report(port=port)  # which says that it has loaded
    app.run_engine()


def _rank(message: Any, parent: Parent) -> None:
    from workers.server.followers import RankLaunch
    from workers.server.main import run_rank

    run_rank(RankLaunch.model_validate(message), parent)


if __name__ == "__main__":
    main(sys.argv[1])
