"""The gateway's own settings. Each field is also a flag, a `BATON_*` variable and a key in the config file."""

import os
import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from workers.common.connection import CLIENT_TIMEOUT
from workers.common.settings import Settings, Size

SECRETS = ("api_key", "admin_key", "key", "key_env", "database")  # the fields whose values are never shown
SQLITE = "sqlite:///"
NO_DATABASE = "none"

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?")
_HOST = re.compile(r"\*|[a-z0-9_.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*")

Name = Annotated[str, Field(min_length=1, max_length=128)]


class KeySettings(Settings):
    """One `[[keys]]` table."""

    model_config = ConfigDict(hide_input_in_errors=True)

    name: Name
    key: str | None = Field(default=None, min_length=1, repr=False)
    key_env: str | None = Field(default=None, min_length=1, repr=False)
    weight: float = Field(default=1, ge=0.001, le=1000)
    models: list[str] | None = None
    requests_per_minute: int | None = Field(default=None, ge=1)
    tokens_per_minute: int | None = Field(default=None, ge=1)
    tokens_per_day: int | None = Field(default=None, ge=1)
    tokens_per_month: int | None = Field(default=None, ge=1)
    cache_group: Name | None = None

    @model_validator(mode="after")
    def _one_secret(self) -> Self:
        if (self.key is None) == (self.key_env is None):
            raise ValueError("give it either `key`, or `key_env` with the name of a variable that holds the key")
        return self


def _tidy_image_host(host: str) -> str:
    tidy = re.sub(r":(80|443)$", "", host.strip().lower())
    if not re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?", tidy):
        raise ValueError(f"{host!r} is not a host; write one like cdn.example.com or files:8080, with no scheme or *")
    return tidy


def tidy_database(url: str) -> str:
    """The URL, with ~ in a file's path expanded. An error never shows it, since it may hold a password."""
    url = url.strip()
    if url.startswith(SQLITE) and (path := url.removeprefix(SQLITE)) not in ("", ":memory:"):
        return SQLITE + os.path.expanduser(path)  # noqa: PTH111  # pathlib raises for an unknown user
    if url != NO_DATABASE and not re.match(r"postgres(ql)?(\+psycopg)?://", url):
        raise ValueError("write sqlite:///PATH, postgresql://USER:PASSWORD@HOST/NAME, or none to store nothing")
    return url


class ServerSettings(Settings):
    """The settings of the gateway itself."""

    model_config = ConfigDict(hide_input_in_errors=True)

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes any free one."""
    api_key: str | None = Field(default=None, min_length=1, repr=False)
    """The key that clients must send as a bearer token."""
    keys: list[KeySettings] = Field(default=[])
    """More keys, with weights and limits: the config file's [[keys]] tables, as a JSON list."""
    admin_key: str | None = Field(default=None, min_length=1, repr=False)
    """The key that `baton reload` must send, and that sees every key's usage. It must differ from every API key."""
    allow_keyless: bool = False
    """Listen beyond loopback with no API key."""
    allowed_origins: list[str] = Field(default=[])
    """The web pages that may call the server from a browser (CORS), like https://app.example.com, or *."""
    allowed_hosts: list[str] = Field(default=[])
    """The names that the server answers to, besides loopback's. Default: any, but none on loopback with no key."""
    log_format: Annotated[Literal["text", "json"], BeforeValidator(lambda name: str(name).strip().lower())] = "text"
    """text, or json for one object a line."""
    client_timeout: float = Field(default=CLIENT_TIMEOUT, gt=0)
    """Seconds that a client gets to send its headers, to send its body, and to read more of a reply."""
    max_body: Size = 8 * 2**20
    """The largest request body. Default: 8MiB."""
    image_hosts: list[Annotated[str, AfterValidator(_tidy_image_host)]] = Field(default=[])
    """The hosts that images may be fetched from, like cdn.example.com or files:8080. Default: none, only data URLs."""
    strict_max_tokens: bool = False
    """Refuse a request whose token limit passes the room left in the context, instead of giving it that room."""
    truncate_inputs: bool = False
    """Cut an embedder's input that is too long, unless its request sets `truncate` to false."""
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
    load_timeout: float = Field(default=60, gt=0)
    """Seconds that a loading worker may go without progress, before `baton serve` ends it."""
    failover_timeout: float = Field(default=60, ge=0)
    """Seconds that a request waits for a worker to come back, before it fails."""
    database: Annotated[str, AfterValidator(tidy_database)] | None = Field(default=None, repr=False)
    """Where to keep usage, budgets, rate limits and stored responses: sqlite:///PATH, postgresql://USER@HOST/NAME, or
    none. Default: memory, but `baton serve` keeps usage in ~/.local/share/baton/usage.db."""
    database_timeout: float = Field(default=0.5, gt=0)
    """Seconds that a request may wait for the database, before the gateway goes on alone."""
    responses_in_memory: bool = False
    """Keep stored responses out of --database."""
    response_ttl: float = Field(default=30 * 86400, gt=0)
    """Seconds after which a stored response expires. Default: 30 days."""
    response_store_size: Size = 128 * 2**20
    """The most that stored responses may take in all. Default: 128MiB."""

    @property
    def api_keys(self) -> list[KeySettings]:
        return ([KeySettings(name="default", key=self.api_key)] if self.api_key else []) + self.keys

    def public(self) -> dict[str, Any]:
        """What the holder of any key may see: whether there are keys, but not whose."""
        hidden = {"api_key": bool(self.api_key), "admin_key": bool(self.admin_key), "keys": len(self.keys)}
        hidden["database"] = self.database not in (None, NO_DATABASE)
        return self.model_dump(mode="json", exclude=set(hidden)) | hidden

    @field_validator("allowed_origins")
    @classmethod
    def _tidy_origins(cls, origins: list[str]) -> list[str]:
        """The origins as browsers send them: in lower case, with no slash and no default port."""
        tidy = [origin.strip().lower().removesuffix("/") for origin in origins]
        if wrong := [origin for origin in tidy if not _ORIGIN.fullmatch(origin)]:
            raise ValueError(f"{wrong[0]!r} is not an origin; write one like https://app.example.com, or * alone")
        return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in tidy]

    @field_validator("allowed_hosts")
    @classmethod
    def _tidy_hosts(cls, hosts: list[str]) -> list[str]:
        tidy = [host.strip().lower().strip("[].") for host in hosts]
        if wrong := [host for host in tidy if not _HOST.fullmatch(host)]:
            raise ValueError(f"{wrong[0]!r} is not a host; write one like llm.example.com, with no port, or * alone")
        return tidy

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        names = Counter([key.name for key in self.api_keys] + (["admin"] if self.admin_key else []))
        if twice := [name for name, count in names.items() if count > 1]:
            taken = "`api_key` is named 'default', and `admin_key` 'admin'"
            raise ValueError(f"Two keys are named {twice[0]!r}. Give each its own `name` ({taken})")
        if self.database and any("\0" in name for name in names):
            raise ValueError("A key's name has a NUL in it, which a database can't hold. Rename the key")
        return self
