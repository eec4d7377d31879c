"""The log's form, the same in both halves."""

import logging
import os

from workers.protocol.errors import StartupError

LEVELS = ("debug", "info", "warning", "error")


def configure_logging() -> None:
    level = os.environ.get("BATON_LOG_LEVEL", "info").lower()
    if level not in LEVELS:
        raise StartupError(f"BATON_LOG_LEVEL is {level!r}. Choose from: {', '.join(LEVELS)}.")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    log = logging.getLogger("baton")
    log.handlers, log.propagate = [handler], False
    log.setLevel(level.upper())
    if level != "debug":
        # transformers imports torchao wherever it is installed, and that complains of kernels that we never use.
        logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in record.getMessage())
        logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum subclass" not in record.getMessage())
