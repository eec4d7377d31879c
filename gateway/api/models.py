"""GET /v1/models"""

from typing import Any

from starlette.responses import Response

from gateway.api.access import find_model, permitted_names
from gateway.api.http import Call, json_reply
from gateway.fleet.fleet import ROUTE_OF


async def list_models(call: Call) -> Response:
    names = permitted_names(call.services.fleet, call.caller.key)
    return json_reply({"object": "list", "data": [_model(call, name) for name in names]})


async def get_model(call: Call) -> Response:
    name = call.path_params["name"]
    find_model(call.services.fleet, call.caller.key, name, ROUTE_OF)  # refuses an unknown name
    return json_reply(_model(call, name))


def _model(call: Call, name: str) -> dict[str, Any]:
    workers = call.services.fleet.workers
    limits = [worker.handshake.max_context for worker in workers if worker.handshake and name in worker.names]
    return {
        "id": name,
        "object": "model",
        "created": call.services.started,
        "owned_by": "baton",
        "max_model_len": min(limits, default=None),  # vLLM's name, which some clients read
    }
