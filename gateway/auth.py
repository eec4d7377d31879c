"""API keys."""

from starlette.types import Scope

from gateway.caller import Key
from gateway.config import ServerSettings
from gateway.errors import ApiError
from workers.protocol.transport import has_bearer


class Keys:
    def __init__(self) -> None:
        self._secret: str | None = None

    def update(self, settings: ServerSettings) -> None:
        self._secret = settings.api_key

    def identify(self, scope: Scope) -> Key:
        if self._secret and not has_bearer(scope, self._secret):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")
        return Key()
