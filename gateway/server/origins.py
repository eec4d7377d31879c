"""Which web pages may call the server.

Any page that its owner visits can send requests to 127.0.0.1, and by pointing its own name at that address it can read
the replies too. Without a key, the first shows only in `Origin` and the second only in `Host`.
"""

from gateway.access.keys import Headers, Keys
from gateway.config import ServerSettings
from gateway.errors import ApiError
from workers.common.transport import is_loopback

_RATE_HEADERS = [
    f"x-ratelimit-{what}-{of}" for what in ("limit", "remaining", "reset") for of in ("requests", "tokens")
]
_EXPOSED = ", ".join(["x-request-id", "request-id", "retry-after", *_RATE_HEADERS]).encode()


def check_host(headers: Headers, settings: ServerSettings, keys: Keys, is_open: bool) -> None:
    # Elsewhere the open routes are exempt, since probes call them by an address that nobody knows in advance.
    if not (keys.keyless and keys.loopback) and (is_open or not settings.allowed_hosts):
        return
    host = headers.get(b"host", b"localhost").decode("latin-1").lower()  # browsers always send one
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].removesuffix(".")
    allowed = settings.allowed_hosts
    if not (name == "127.0.0.1" or name in allowed or "*" in allowed or is_loopback(name)):
        message = f"This server does not answer to the Host {name[:100]!r}. Add it to --allowed-hosts."
        raise ApiError(message, status=403, code="host_not_allowed")


def check_origin(headers: Headers, settings: ServerSettings, keys: Keys, preflight: bool) -> Headers:
    """The CORS headers of the reply."""
    if (sent := headers.get(b"origin")) is None:
        return {b"vary": b"origin"} if settings.allowed_origins else {}
    origin = sent.decode("latin-1").lower()
    if origin in settings.allowed_origins or "*" in settings.allowed_origins:
        cors = {b"access-control-allow-origin": sent, b"vary": b"origin"}
        if not preflight:
            return cors | {b"access-control-expose-headers": _EXPOSED}
        return cors | {
            b"access-control-allow-methods": b"GET, POST, DELETE",
            # The SDKs add headers of their own, which change from release to release.
            b"access-control-allow-headers": headers.get(b"access-control-request-headers", b""),
            b"access-control-allow-private-network": b"true",
            b"access-control-max-age": b"600",
        }
    own = sent.lower().partition(b"://")[2] == headers.get(b"host", b"?").lower()
    if preflight or (keys.keyless and not own):
        message = f"Pages from the Origin {origin[:100]!r} may not call this server. Add it to --allowed-origins."
        raise ApiError(message, status=403, code="origin_not_allowed")
    return {}
