"""The gateway's own settings. Each field is also a flag, a `BATON_*` variable and a key in the config file."""

from typing import Literal

from pydantic import Field

from workers.protocol.settings import Settings, Size


class ServerSettings(Settings):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes any free one."""
    api_key: str | None = Field(default=None, min_length=1)
    """The key that clients must send as a bearer token."""
    max_body: Size = 8 * 2**20
    """The largest request body. Default: 8MiB."""
    max_queue: int = Field(default=256, ge=0)
    """How many answers may wait for each model, beyond those that its workers run at once."""
    routing: Literal["prefix", "least-loaded"] = "prefix"
    """prefix weighs a worker's cached share of the prompt against its load; least-loaded counts only load."""
    shutdown_timeout: float = Field(default=30, ge=0)
    """Seconds that running requests get to finish after SIGTERM."""
    swap_timeout: float = Field(default=300, ge=0)
    """Seconds that a request waits for a model whose only worker is being replaced."""
    worker_timeout: float = Field(default=10, gt=0)
    """Seconds of silence after which a worker counts as frozen."""
    failover_timeout: float = Field(default=60, ge=0)
    """Seconds that a request waits for a worker to come back, before it fails."""
