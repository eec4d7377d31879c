"""What happens around each route: request id, key, body limit, errors and cancellation."""

from starlette import routing
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.api.http import Call, Route, json_reply
from gateway.caller import Caller
from gateway.errors import ApiError, unexpected
from gateway.routes import ROUTES
from gateway.services import Services
from workers.protocol.transport import until_disconnect
from workers.protocol.units import format_size


def create_app(services: Services) -> ASGIApp:
    routes = [routing.Route(route.path, Endpoint(services, route)) for route in ROUTES]
    router = routing.Router(routes, redirect_slashes=False, default=Endpoint(services, Route("", "", _not_found)))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].rstrip("/") or "/"  # many clients don't follow a POST's redirect
        await router(scope, receive, send)

    return app


async def _not_found(call: Call) -> Response:
    paths = ", ".join(route.path.replace(":path", "") for route in ROUTES)
    raise ApiError(f"There is no such route. A client's base URL ends in /v1. The routes are: {paths}.", status=404)


class Endpoint:
    """Plain ASGI, because Starlette's own wrappers don't notice a client that leaves before the reply."""

    def __init__(self, services: Services, route: Route) -> None:
        self.services = services
        self.route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = Caller()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", caller.id.encode())]
            await send(message)

        async def respond(call: Call) -> None:
            response = await self.route.handler(call)
            await response(scope, receive, send_with_id)

        try:
            if self.route.access != "open":
                caller.key = self.services.keys.identify(scope)
            if self.route.method not in ("", scope["method"].replace("HEAD", "GET")):
                raise ApiError(f"This route takes {self.route.method}.", status=405)
            content = await self._read(Request(scope, receive))
            await until_disconnect(receive, respond(Call(self.services, caller, content, scope.get("path_params", {}))))
        except ClientDisconnect:
            pass
        except Exception as error:  # streams deal with their own, so nothing has been sent yet
            failure = error if isinstance(error, ApiError) else unexpected(caller.id)
            self.services.metrics.errors.labels(failure.status).inc()
            body = self.route.error_body(failure) if self.route.error_body else failure.body
            await json_reply(body, failure.status, failure.headers)(scope, receive, send_with_id)

    async def _read(self, request: Request) -> bytes:
        limit = self.services.settings.max_body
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
