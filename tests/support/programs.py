"""Programs that some tests need, and pip can't install."""

import os
import shutil

import pytest


def program(*names):
    """The path of the first of these that is installed. CI installs them all, so there a missing one is a failure."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        missing = pytest.fail if os.environ.get("NEEDS_ALL_PROGRAMS") else pytest.skip
        missing(f"needs {names[0]} on PATH; .ci/run shows how to install it")
    return path
