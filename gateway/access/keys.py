"""Who is calling: the API keys, the administrator's, and each request's caller."""

import hashlib
import hmac
import os
import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.access.budgets import Budget
from gateway.access.rates import Quota, Reservation
from gateway.config import KeySettings, ServerSettings
from gateway.errors import ApiError
from workers.common.errors import StartupError
from workers.common.transport import clean_secret, is_loopback

Headers = dict[bytes, bytes]

_RELAYED = (b"origin", b"forwarded", b"x-forwarded-for", b"x-real-ip")  # sent by a web page, or through a proxy


@dataclass(frozen=True)
class Key:
    """What an API key stands for. It holds no secret."""

    name: str = ""
    weight: float = 1
    cache_salt: str = ""  # the same at every gateway; keys with different salts share no cached prefixes
    models: frozenset[str] | None = None  # None allows all
    quota: Quota | None = field(default=None, compare=False)


class Demand(NamedTuple):
    """What a request's body says of its size, which is all that is known before it is tokenised."""

    body_bytes: int = 0
    max_tokens: int | None = None
    answers: int = 1
    ignore_eos: bool = False


@dataclass
class Caller:
    """Who sent one request, and what it has cost so far."""

    key: Key = field(default_factory=Key)
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrived: float = field(default_factory=time.monotonic)
    demand: Demand = field(default_factory=Demand)
    model: str | None = None  # as the server names it, never as the request does
    places: int = 1  # how many of its answers admission lets run at once
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompts'
    completion_tokens: int = 0
    failovers: int = 0
    error: str | None = None  # the code of an error that came after the 200
    reservation: Reservation | None = None  # if its key's tokens are limited
    held: ExitStack = field(default_factory=ExitStack)  # what it gives back when it ends

    def spend(self, prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
        """Count work as it is done: once for the prompts, and then at every event."""
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens
        if self.reservation is not None:
            self.reservation.spend(prompt_tokens + completion_tokens)


ANYONE = Key()


class Keys:
    """The keys that the server accepts now."""

    def __init__(self) -> None:
        self.keyless = True
        self.loopback = True
        self.quotas: dict[str, Quota] = {}  # by the key's name
        self._host: str | None = None
        self._keys: list[tuple[bytes, Key]] = []  # by digest, so that a comparison can't even show a key's length
        self._admin: Key | None = None
        self._local_admin = False

    def update(self, settings: ServerSettings) -> None:
        """Take the keys of `settings`, or raise StartupError with nothing changed."""
        host = settings.host if self._host is None else self._host  # a reload doesn't move the listener
        entries = settings.api_keys
        if not entries and not is_loopback(host) and not settings.allow_keyless:
            raise StartupError(
                f"Anyone who can reach {host} could use this server. Set --api-key (BATON_API_KEY), "
                "or pass --allow-keyless (BATON_ALLOW_KEYLESS=1) if that is what you want."
            )
        admin = [KeySettings(name="admin", key=settings.admin_key)] if settings.admin_key else []
        by_digest: dict[bytes, KeySettings] = {}
        for entry in entries + admin:
            if (first := by_digest.setdefault(_digest(_secret(entry).encode()), entry)) is not entry:
                raise StartupError(f"The keys {first.name!r} and {entry.name!r} are the same. Give each its own.")

        self.quotas = {entry.name: self.quotas.get(entry.name) or Quota() for entry in entries + admin}
        self._keys = [(digest, self._key(entry)) for digest, entry in by_digest.items()]
        self._admin = self._keys[-1][1] if admin else None
        self._host, self.loopback, self.keyless = host, is_loopback(host), not entries
        self._local_admin = self.keyless and self.loopback and not admin and not settings.allowed_hosts

    def revoke(self, settings: ServerSettings) -> list[str]:
        """Drop the keys that these valid settings lack, and return their names. No API key is added.

        A new admin key does take its predecessor's place, or nobody could follow a failed reload with another.
        """
        coming = Keys()
        coming.update(settings)
        staying = dict(coming._keys)
        admin = next((digest for digest, key in coming._keys if key is coming._admin), None)
        kept, names = [], []
        for digest, key in self._keys:
            if digest == admin if key is self._admin else digest in staying or coming.keyless:
                kept.append((digest, key))
                continue
            names.append(key.name)
            if key is self._admin and admin:
                kept.append((admin, key))
            elif key is self._admin:
                self._admin = None
        self._keys = kept
        return names

    def identify(self, headers: Headers) -> Key:
        if self.keyless:
            return ANYONE
        if (key := self._find(headers)) is None:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")
        return key

    def identify_admin(self, headers: Headers) -> Key:
        """The administrator's key. With no keys at all, any program on this machine counts as the administrator."""
        if self._local_admin and not any(name in headers for name in _RELAYED):
            return ANYONE
        key = self._find(headers)
        if key is not None and key is self._admin:
            return key
        status = 401 if key is None and (self._admin or not self.keyless) else 403
        if self._admin is None:
            message = "Administration is off. Restart the server with --admin-key (BATON_ADMIN_KEY), and send that."
        else:
            message = "This needs the admin key that the server has now. Give it as --admin-key (BATON_ADMIN_KEY)."
        raise ApiError(message, status=status, code="admin_key_required")

    def _find(self, headers: Headers) -> Key | None:
        """The key in the headers. All are compared, match or not. Anthropic's clients may send both headers."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        found = None
        for secret in (headers.get(b"x-api-key"), token if scheme.lower() == b"bearer" else None):
            if secret:
                given = _digest(secret.strip())
                for digest, key in self._keys:
                    if hmac.compare_digest(given, digest):
                        found = key
        return found

    def _key(self, entry: KeySettings) -> Key:
        quota = self.quotas[entry.name]
        quota.limit(entry.requests_per_minute, entry.tokens_per_minute)
        budgets = Budget("day", entry.tokens_per_day or 0), Budget("month", entry.tokens_per_month or 0)
        quota.budgets = [budget for budget in budgets if budget.limit]
        # From a name and not the secret, which workers could otherwise guess at.
        owner = f"group {entry.cache_group}" if entry.cache_group else f"key {entry.name}"
        models = None if entry.models is None else frozenset(entry.models)
        return Key(entry.name, entry.weight, _digest(owner.encode()).hex()[:32], models, quota)


def _secret(entry: KeySettings) -> str:
    """A key's secret. Variables are read only here, so a worker that shares the config file needs none of them."""
    value = os.environ.get(entry.key_env) if entry.key_env else entry.key
    # The variable goes unnamed, in case the key itself was written there.
    name = f"The variable in `key_env` of the key {entry.name!r}" if entry.key_env else f"The key {entry.name!r}"
    if (secret := clean_secret(value, name)) is None:
        raise StartupError(f"{name} is not set. Set it where the gateway starts.")
    return secret


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()
