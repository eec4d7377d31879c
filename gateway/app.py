"""The routes, and what happens around each: request id, key, body limit, errors and cancellation."""

import secrets
import time
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.api import chat, classify, completions, embeddings, rerank, status
from gateway.api.http import Call, Services, json_reply
from gateway.config import ServerSettings
from gateway.errors import ApiError, unexpected
from workers.protocol.transport import has_bearer, until_disconnect
from workers.protocol.units import format_size

Handler = Callable[[Call], Awaitable[Response]]

ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/chat/completions", chat.chat_completions),
    ("POST", "/v1/completions", completions.completions),
    ("POST", "/v1/embeddings", embeddings.embeddings),
    ("POST", "/v1/rerank", rerank.rerank),
    ("POST", "/v2/rerank", rerank.rerank),
    ("POST", "/classify", classify.classify),
    ("GET", "/v1/models", status.list_models),
    ("GET", "/v1/models/{name:path}", status.get_model),
    ("GET", "/health", status.health),
    ("GET", "/ready", status.ready),
    ("GET", "/status", status.status),
    ("GET", "/metrics", status.metrics),
]
OPEN_PATHS = {"/health", "/ready"}


def create_app(settings: ServerSettings, services: Services) -> ASGIApp:
    routes = [Route(path, Endpoint(settings, services, method, handler)) for method, path, handler in ROUTES]
    router = Router(routes, redirect_slashes=False, default=Endpoint(settings, services, None, _not_found))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].rstrip("/") or "/"  # many clients don't follow a POST's redirect
        await router(scope, receive, send)

    return app


async def _not_found(call: Call) -> Response:
    paths = ", ".join(path.replace(":path", "") for _, path, _ in ROUTES)
    raise ApiError(f"There is no such route. A client's base URL ends in /v1. The routes are: {paths}.", status=404)


class Endpoint:
    """Plain ASGI, because Starlette's own wrappers don't notice a client that leaves before the reply."""

    def __init__(self, settings: ServerSettings, services: Services, method: str | None, handler: Handler) -> None:
        self.settings = settings
        self.services = services
        self.method = method
        self.handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, arrived = secrets.token_hex(12), time.monotonic()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        async def respond(call: Call) -> None:
            response = await self.handler(call)
            await response(scope, receive, send_with_id)

        try:
            self._admit(scope)
            content = await self._read(Request(scope, receive))
            call = Call(self.services, request_id, arrived, content, scope.get("path_params", {}))
            await until_disconnect(receive, respond(call))
        except ClientDisconnect:
            pass
        except Exception as error:  # streams deal with their own, so nothing has been sent yet
            failure = error if isinstance(error, ApiError) else unexpected(request_id)
            self.services.metrics.errors.labels(failure.status).inc()
            await json_reply(failure.body, failure.status, failure.headers)(scope, receive, send_with_id)

    def _admit(self, scope: Scope) -> None:
        key = self.settings.api_key
        if key and scope["path"] not in OPEN_PATHS and not has_bearer(scope, key):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")
        if self.method not in (None, scope["method"].replace("HEAD", "GET")):
            raise ApiError(f"This route takes {self.method}.", status=405)

    async def _read(self, request: Request) -> bytes:
        limit = self.settings.max_body
        content = bytearray()
        if int(request.headers.get("content-length", 0)) <= limit:
            async for part in request.stream():
                content += part
                if len(content) > limit:
                    break
            else:
                return bytes(content)
        message = f"The body is larger than {format_size(limit)}. Send less, or raise the server's --max-body."
        raise ApiError(message, status=413, code="request_too_large")
