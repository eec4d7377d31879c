"""GET /openapi.json, made from the routes and their request types."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache

from pydantic.json_schema import models_json_schema
from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.replies import Json
from gateway.api.route import Handler, PathParams, Route
from gateway.requests.services import Services

_PARAMETER = re.compile(r"\{(\w+)(?::\w+)?\}")
_TEXT: Json = {"type": "string"}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type"],
            "properties": {
                "message": _TEXT,
                "type": _TEXT,
                "param": {"type": ["string", "null"]},
                "code": {"type": ["string", "null"]},
            },
        }
    },
}


def describing(routes: Callable[[], Sequence[Route]]) -> Handler:
    """The route's handler. It asks for the routes late, since it is one of them."""

    @cache
    def content() -> bytes:
        return json.dumps(describe(routes())).encode()  # orjson refuses the bound of `seed`

    async def openapi(services: Services, caller: Caller, path: PathParams) -> Response:
        return Response(content(), media_type="application/json")

    return openapi


def describe(routes: Sequence[Route]) -> Json:
    bodies = dict.fromkeys(each.body for each in routes if each.body)
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, Json] = {}
    for each in routes:
        body = references[each.body, "validation"] if each.body else None
        paths.setdefault(_PARAMETER.sub(r"{\1}", each.path), {})[each.method.lower()] = _operation(each, body)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": "1", "description": "In any request, null means unset."},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"] | {"Error": _ERROR},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, body: Json | None) -> Json:
    def as_json(schema: Json) -> Json:
        return {"application/json": {"schema": schema}}

    streams = route.body is not None and "stream" in route.body.model_fields
    operation: Json = {
        "operationId": "_".join(re.findall(r"[a-z0-9]+", f"{route.method} {route.path}".lower().replace(":path", ""))),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": _TEXT} for name in _PARAMETER.findall(route.path)
        ],
        "security": [] if route.access == "open" else [{"key": []}],
        "responses": {
            "200": {"description": "The reply, or with `stream` its events" if streams else "The reply"},
            "default": {"description": "An error", "content": as_json({"$ref": "#/components/schemas/Error"})},
        },
    }
    for name, schema in (route.query.model_json_schema()["properties"] if route.query else {}).items():
        operation["parameters"].append({"name": name, "in": "query", "schema": schema})
    if body:
        operation["requestBody"] = {"required": True, "content": as_json(body)}
        operation["responses"]["200"]["content"] = as_json({"type": "object"}) | (
            {"text/event-stream": {}} if streams else {}
        )
    return operation
