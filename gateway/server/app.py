"""What happens around each route: request id, origin, key, body, errors, cancellation and the line in the log."""

import asyncio
import logging
import math
import time
from collections import defaultdict

from starlette import routing
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from gateway.access.keys import Caller, Headers
from gateway.api.body import demand, parse, parse_query
from gateway.api.replies import json_reply
from gateway.api.route import PathParams, Route
from gateway.config import ServerSettings
from gateway.errors import ApiError, unexpected
from gateway.requests.services import Services
from gateway.server.origins import check_host, check_origin
from gateway.server.routes import ROUTES
from workers.common.fair_pool import current_tenant
from workers.common.logs import log_fields
from workers.common.transport import until_disconnect
from workers.common.units import format_size

POLLED = ("/status", "/metrics")  # like the open routes, these are logged only at the debug level, or when refused
HUNG_UP = 499  # nginx's status for a client that left first


class App:
    """The gateway's ASGI app. It counts the work under way, which a shutdown waits for."""

    def __init__(self, services: Services) -> None:
        self.running = 0
        self.last_arrival = -math.inf
        self._services = services
        by_path = defaultdict(list)
        for route in ROUTES:
            by_path[route.path].append(route)
        routes = [routing.Route(path, Endpoint(services, each)) for path, each in by_path.items()]
        unknown = Endpoint(services, [Route("", "", _not_found)])
        self._router = routing.Router(routes, redirect_slashes=False, default=unknown)

    @property
    def client_timeout(self) -> float:
        return self._services.config.settings.client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fleet = self._services.fleet
        # Probes, scrapes, consoles and reloads would keep a stopping gateway alive for nothing.
        is_work = scope["method"] == "POST" and not scope["path"].startswith("/admin/")
        if is_work:
            self.last_arrival = time.monotonic()
        self.running += is_work
        scope["path"] = scope["path"].rstrip("/") or "/"  # many clients don't follow a POST's redirect
        try:
            await self._router(scope, receive, send)
        except asyncio.CancelledError:
            if not fleet.stopping:  # after a signal it is the server's own doing, and uvicorn would log a traceback
                raise
        finally:
            self.running -= is_work


async def _not_found(services: Services, caller: Caller, path: PathParams) -> Response:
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
        settings = services.config.settings
        method = scope["method"].replace("HEAD", "GET")
        route = self.routes.get(method, self.first)
        added = dict.fromkeys((b"x-request-id", b"request-id"), caller.id.encode())  # OpenAI's and Anthropic's
        if services.fleet.stopping:  # so that the client's next request finds another gateway
            added[b"connection"] = b"close"
        status, whole = HUNG_UP, False

        async def reply(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                limits = caller.key.quota.headers() if caller.key.quota else {}
                status, message["headers"] = message["status"], [*message["headers"], *(added | limits).items()]
            await send(message)

        async def respond(content: bytes) -> None:
            nonlocal whole
            if route.query is not None:
                response = await route.handler(services, caller, parse_query(route.query, scope["query_string"]))
            elif route.body is None:
                response = await route.handler(services, caller, scope.get("path_params", {}))
            else:
                body = await parse(route.body, content or route.default_body)
                caller.demand = demand(body, len(content))
                response = await route.handler(services, caller, body)
            await response(scope, receive, reply)
            whole = True

        try:
            preflight = method == "OPTIONS" and b"access-control-request-method" in headers and b"origin" in headers
            check_host(headers, settings, services.keys, route.access == "open")
            added |= check_origin(headers, settings, services.keys, preflight)
            if preflight:  # which never carries a key
                await Response(status_code=204)(scope, receive, reply)
                return
            self._identify(caller, route, method, headers)
            if route.method == "POST":
                await services.records.ledger.admit(caller.key)
            # Anyone can call an open route, so it keeps no body.
            content = b"" if route.access == "open" else await _read_body(receive, headers, settings)
            await until_disconnect(receive, respond(content))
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

    def _identify(self, caller: Caller, route: Route, method: str, headers: Headers) -> None:
        if route.access == "admin":
            caller.key = self.services.keys.identify_admin(headers)
        elif route.access == "key":
            caller.key = self.services.keys.identify(headers)
        current_tenant.set(caller.key.name)
        if route.method not in ("", method):
            raise ApiError(f"This route takes {' or '.join(self.routes)}.", status=405)


async def _read_body(receive: Receive, headers: Headers, settings: ServerSettings) -> bytes:
    content = bytearray()
    try:
        if int(headers.get(b"content-length", 0)) <= settings.max_body:
            async with asyncio.timeout(settings.client_timeout):
                while len(content) <= settings.max_body:
                    if (part := await receive())["type"] == "http.disconnect":
                        raise ClientDisconnect
                    content += part["body"]
                    if not part["more_body"] and len(content) <= settings.max_body:
                        return bytes(content)
    except TimeoutError:
        limit = f"{settings.client_timeout:g} seconds"
        message = f"The body did not arrive within {limit}. Send it faster, or raise the server's --client-timeout."
        raise ApiError(message, status=408, code="request_timeout") from None
    message = f"The body is larger than {format_size(settings.max_body)}. Send less, or raise the server's --max-body."
    raise ApiError(message, status=413, code="request_too_large")


def _log(caller: Caller, scope: Scope, route: Route, status: int) -> None:
    """Write the request's line. No field is the client's own text: even the path is the route's pattern."""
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
