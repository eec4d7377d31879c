"""Failures that end start-up with one message and no traceback."""


class StartupError(Exception):
    """Its message names the cause and the fix."""
