"""The gateway: speaks to clients in text, and to workers in token ids. It never imports torch."""

from gateway.embedded import Server, serve
from workers.common.errors import StartupError

__all__ = ["Server", "StartupError", "serve"]
