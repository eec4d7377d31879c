"""Failures that end start-up with one message and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class StartupError(Exception):
    """A reason why Baton can't start. Its message names the cause and the fix."""


@contextmanager
def about_draft() -> Iterator[None]:
    """A draft model goes through the code of any model, whose errors would seem to be of MODEL and its flags."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--draft: {str(error).replace('--quantize', '--draft-quantize')}") from error
