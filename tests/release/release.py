"""The released code, and how to run it beside today's."""

import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.servers import ROOT, environment

COMMIT = "ac59637"
RECORDED = Path(__file__).with_name("recorded")  # written by `python -m tests.release.record`


def unpack(folder):
    """Write the released files to `folder`. Returns False if this checkout lacks the commit."""
    if not shutil.which("git"):
        return False
    done = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if done.returncode:
        return False
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4 on
        archive.extractall(folder)
    return True


def code_in(root):
    """The variables with which Python imports Baton from `root`, and not from the current folder."""
    return {"PYTHONPATH": environment()["PYTHONPATH"].replace(str(ROOT), str(root), 1), "PYTHONSAFEPATH": "1"}


def python(root, *args, env=None):
    """Run Python to its end, with the Baton in `root`."""
    command, env = [sys.executable, *map(str, args)], environment(code_in(root) | (env or {}))
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
