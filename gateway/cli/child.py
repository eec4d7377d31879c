"""The process behind `gateway.serve`: `baton serve`, with its settings on standard input. It dies with its caller."""

import difflib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import click

from gateway.embedded import FAILED
from workers.protocol.errors import StartupError


def main(caller: int) -> None:
    if sys.platform != "win32":
        # Interrupting a notebook's cell signals its children too. uvicorn would replace a handler, but not a mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        threading.Thread(target=_watch_parent, args=[caller], daemon=True).start()
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    threading.Thread(target=_watch_pipe, daemon=True).start()
    try:
        _serve(json.loads(line))
    except (StartupError, click.ClickException) as error:
        reason = error.format_message() if isinstance(error, click.ClickException) else str(error)
        print(f"\n{FAILED}{json.dumps(reason)}", flush=True)
        sys.exit(1)


def _serve(settings: dict[str, Any]) -> None:
    from gateway.cli.main import serve  # slow, so it comes after the signal's mask
    from workers.protocol.logs import configure_logging

    configure_logging()
    with serve.make_context("serve", []) as context:  # which reads the BATON_* variables
        for name in settings.keys() - context.params.keys():
            guess = "".join(f" Did you mean `{each}`?" for each in difflib.get_close_matches(name, context.params, 1))
            raise StartupError(f"There is no setting `{name}`.{guess} `baton serve --help` lists them.")
        context.params |= settings
        if "config" in settings:
            context.params["config"] = Path(str(settings["config"]))
        serve.invoke(context)


def _watch_pipe() -> None:
    """The caller's end closes however it dies. The kernel's own signal would come when the calling thread ends."""
    while os.read(0, 1):
        pass
    os._exit(1)


def _watch_parent(caller: int) -> None:
    """A fork of the caller, such as a data loader's, can outlive it and keep the pipe open."""
    while os.getppid() == caller:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
