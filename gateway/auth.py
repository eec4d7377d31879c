"""API keys, and the administrator's."""

import hashlib
import hmac
import os

from gateway.caller import Key
from gateway.config import KeySettings, ServerSettings
from gateway.errors import ApiError
from gateway.rates import Quota
from workers.protocol.errors import StartupError
from workers.protocol.transport import clean_secret, is_loopback

Headers = dict[bytes, bytes]

ANYONE = Key()
_RELAYED = (b"origin", b"forwarded", b"x-forwarded-for", b"x-real-ip")  # sent by a web page, or through a proxy


class Keys:
    def __init__(self) -> None:
        self.keyless = True
        self.loopback = True
        self._host: str | None = None
        self._keys: list[tuple[bytes, Key]] = []  # by digest, so that a comparison can't even show a key's length
        self._admin: Key | None = None
        self._quotas: dict[str, Quota] = {}
        self._local_admin = False

    def update(self, settings: ServerSettings) -> None:
        """Raises StartupError before it changes anything."""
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
            if (twin := by_digest.setdefault(_digest(_secret(entry).encode()), entry)) is not entry:
                raise StartupError(f"The keys {twin.name!r} and {entry.name!r} are the same. Give each its own.")

        self._quotas = {entry.name: self._quotas.get(entry.name) or Quota() for entry in entries + admin}
        self._keys = [(digest, self._key(entry)) for digest, entry in by_digest.items()]
        self._admin = self._keys[-1][1] if admin else None
        self._host, self.loopback, self.keyless = host, is_loopback(host), not entries
        self._local_admin = self.keyless and self.loopback and not admin and not settings.allowed_hosts

    def identify(self, headers: Headers) -> Key:
        if self.keyless:
            return ANYONE
        if (key := self._find(headers)) is None:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")
        return key

    def identify_admin(self, headers: Headers) -> Key:
        """With no keys at all, this machine's programs may have the server read its own config file again."""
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
        """It compares with every key, match or not. Anthropic's clients may send both headers, one a stand-in."""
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
        quota = self._quotas[entry.name]
        quota.limit(entry.requests_per_minute, entry.tokens_per_minute)
        # From a name and not the secret, which workers could otherwise guess at.
        owner = f"group {entry.cache_group}" if entry.cache_group else f"key {entry.name}"
        models = None if entry.models is None else frozenset(entry.models)
        return Key(entry.name, entry.weight, _digest(owner.encode()).hex()[:32], models, quota)


def _secret(entry: KeySettings) -> str:
    """Variables are read only here, so a worker that shares the config file needs none of them."""
    value = os.environ.get(entry.key_env) if entry.key_env else entry.key
    # The variable goes unnamed, in case the key itself was written there.
    name = f"The variable in `key_env` of the key {entry.name!r}" if entry.key_env else f"The key {entry.name!r}"
    if (secret := clean_secret(value, name)) is None:
        raise StartupError(f"{name} is not set. Set it where the gateway starts.")
    return secret


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()
