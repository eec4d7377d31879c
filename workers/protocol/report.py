"""What both halves print for people."""

import logging
import os

from workers.protocol.errors import StartupError
from workers.protocol.messages import Handshake
from workers.protocol.units import format_size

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


def describe_deployment(name: str, label: str, handshake: Handshake) -> list[str]:
    where = handshake.deployment
    return [
        f"{name} is on {label}: {format_size(where.weight_bytes)} of {where.dtype} weights",
        f"  KV cache: {format_size(where.kv_bytes)}, {where.kv_tokens:,} tokens; context {handshake.max_context:,}",
        f"  runner: {where.runner} ({where.runner_reason})",
        *(f"  WARNING: {warning}" for warning in where.warnings),
    ]
