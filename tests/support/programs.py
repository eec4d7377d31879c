"""Programs that some tests need, and pip can't install."""

import os
import shutil

import pytest


def missing(reason):
    """Skips the test. CI installs everything, so there it fails."""
    (pytest.fail if os.environ.get("NEEDS_ALL_PROGRAMS") else pytest.skip)(reason)


def program(*names):
    """The path of the first of these that is installed."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        missing(f"needs {names[0]} on PATH; .ci/run shows how to install it")
    return path
