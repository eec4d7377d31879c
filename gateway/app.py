"""What happens around each route: request id, key, limits, errors, cancellation and the line in the log."""

import logging
import time
from collections import defaultdict

from starlette import routing
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from gateway.api.http import Call, Route, json_reply
from gateway.api.limits import read_body
from gateway.auth import Headers
from gateway.caller import Caller
from gateway.errors import ApiError, unexpected
from gateway.origins import check_host, check_origin
from gateway.routes import ROUTES
from gateway.services import Services
from workers.protocol.logs import log_fields
from workers.protocol.transport import until_disconnect

POLLED = ("/status", "/metrics")  # like the open routes, these are logged only at the debug level, or when refused
HUNG_UP = 499  # nginx's status for a client that left first


class App:
    def __init__(self, services: Services) -> None:
        self._services = services
        by_path = defaultdict(list)
        for route in ROUTES:
            by_path[route.path].append(route)
        routes = [routing.Route(path, Endpoint(services, each)) for path, each in by_path.items()]
        unknown = Endpoint(services, [Route("", "", _not_found)])
        self._router = routing.Router(routes, redirect_slashes=False, default=unknown)

    @property
    def client_timeout(self) -> float:
        return self._services.settings.client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].rstrip("/") or "/"  # many clients don't follow a POST's redirect
        await self._router(scope, receive, send)


async def _not_found(call: Call) -> Response:
    paths = ", ".join(dict.fromkeys(route.path.replace(":path", "") for route in ROUTES))
    raise ApiError(f"There is no such route. A client's base URL ends in /v1. The routes are: {paths}.", status=404)


class Endpoint:
    """One path. It is plain ASGI, because Starlette's wrappers don't notice a client that leaves before the reply."""

    def __init__(self, services: Services, routes: list[Route]) -> None:
        self.services = services
        self.routes = {route.method: route for route in routes}
        self.first = routes[0]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services, caller, headers = self.services, Caller(), dict(scope["headers"])
        method = scope["method"].replace("HEAD", "GET")
        route = self.routes.get(method, self.first)
        added = dict.fromkeys((b"x-request-id", b"request-id"), caller.id.encode())  # OpenAI's and Anthropic's
        status, whole = HUNG_UP, False

        async def reply(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *added.items()]
            await send(message)

        async def respond(call: Call) -> None:
            nonlocal whole
            await call.read_ahead(route.body)
            response = await route.handler(call)
            await response(scope, receive, reply)
            whole = True

        try:
            preflight = method == "OPTIONS" and b"access-control-request-method" in headers and b"origin" in headers
            check_host(headers, services.settings, services.keys, route.access == "open")
            added |= check_origin(headers, services.settings, services.keys, preflight)
            if preflight:  # which never carries a key
                await Response(status_code=204)(scope, receive, reply)
                return
            self._admit(caller, route, method, headers)
            # Anyone can call an open route, so it keeps no body.
            content = b"" if route.access == "open" else await read_body(receive, headers, services.settings)
            await until_disconnect(receive, respond(Call(services, caller, content, scope.get("path_params", {}))))
            status = status if whole else HUNG_UP
        except ClientDisconnect:
            pass
        except Exception as error:  # streams deal with their own, so nothing has been sent yet
            failure = error if isinstance(error, ApiError) else unexpected(caller.id)
            caller.error = failure.code
            services.metrics.errors.labels(failure.status).inc()
            if failure.status == 405:
                added[b"allow"] = ", ".join(self.routes).encode()
            body = route.error_body(failure) if route.error_body else failure.body
            await json_reply(body, failure.status, failure.headers)(scope, receive, reply)
        finally:
            caller.held.close()
            _log(caller, scope, route, status)

    def _admit(self, caller: Caller, route: Route, method: str, headers: Headers) -> None:
        if route.access == "admin":
            caller.key = self.services.keys.identify_admin(headers)
        elif route.access == "key":
            caller.key = self.services.keys.identify(headers)
        if route.method not in ("", method):
            raise ApiError(f"This route takes {' or '.join(self.routes)}.", status=405)
        if route.method == "POST" and caller.key.quota is not None:
            caller.key.quota.admit()


def _log(caller: Caller, scope: Scope, route: Route, status: int) -> None:
    """No field is the client's own text: even the path is the route's pattern."""
    routine = status == 204 or ((route.access == "open" or route.path in POLLED) and status not in (401, 403, 500))
    fields = {
        "id": caller.id,
        "client": scope["client"][0] if scope["client"] else None,
        "method": scope["method"],  # the parser accepts only those that it knows
        "route": route.path or None,
        "status": status,
        "key": caller.key.name or None,
        "model": caller.model,
        "prompt_tokens": caller.prompt_tokens,
        "completion_tokens": caller.completion_tokens,
        "seconds": round(time.monotonic() - caller.arrived, 3),
        "failovers": caller.failovers,
        "error": caller.error,
    }
    log_fields(logging.DEBUG if routine and scope["method"] != "DELETE" else logging.INFO, "request", fields)
