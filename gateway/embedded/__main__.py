"""The process behind `gateway.serve`: `baton serve`, with its settings on standard input. It dies with its caller."""

import difflib
import signal
import sys
from pathlib import Path
from typing import Any

import click

from workers.common.child import Parent
from workers.common.errors import StartupError


def main(caller: int) -> None:
    if sys.platform != "win32":
        # Interrupting a notebook's cell signals its children too. uvicorn would replace a handler, but not a mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    parent = Parent()
    parent.exit_with_process(caller)  # not with the calling thread, which may end first
    if (settings := parent.receive()) is None:
        return
    parent.exit_with_pipe()
    try:
        _serve(settings)
    except (StartupError, click.ClickException) as error:
        parent.report(error=error.format_message() if isinstance(error, click.ClickException) else str(error))
        sys.exit(1)


def _serve(settings: dict[str, Any]) -> None:
    from gateway.cli.main import serve  # slow, so it comes after the signal's mask
    from workers.common.logs import configure_logging

    configure_logging()
    with serve.make_context("serve", []) as context:  # which reads the BATON_* variables
        for name in settings.keys() - context.params.keys():
            guess = "".join(f" Did you mean `{each}`?" for each in difflib.get_close_matches(name, context.params, 1))
            raise StartupError(f"There is no setting `{name}`.{guess} `baton serve --help` lists them.")
        context.params |= settings
        if "config" in settings:
            context.params["config"] = Path(str(settings["config"]))
        serve.invoke(context)


if __name__ == "__main__":
    main(int(sys.argv[1]))
