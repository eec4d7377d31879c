"""GET /v1/models, with the fields that OpenAI's clients read and those that Anthropic's do."""

from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from gateway.access.admission import find_model, permitted_names
from gateway.access.keys import Caller
from gateway.api.replies import json_reply
from gateway.api.route import PathParams
from gateway.fleet.fleet import ROUTE_OF
from gateway.requests.services import Services


async def list_models(services: Services, caller: Caller, path: PathParams) -> Response:
    names = permitted_names(services.fleet, caller.key)
    page = {"has_more": False, "first_id": names[0] if names else None, "last_id": names[-1] if names else None}
    return json_reply({"object": "list", "data": [_model(services, name) for name in names], **page})


async def get_model(services: Services, caller: Caller, path: PathParams) -> Response:
    name = path["name"]
    find_model(services.fleet, caller.key, name, ROUTE_OF)  # refuses an unknown name
    return json_reply(_model(services, name))


def _model(services: Services, name: str) -> dict[str, Any]:
    workers = [worker for worker in services.fleet.workers if name in worker.all_names]
    limits = [worker.handshake.max_context for worker in workers if worker.handshake]
    return {
        "id": name,
        "object": "model",
        "created": services.started,
        "owned_by": "baton",
        "max_model_len": min(limits, default=None),  # vLLM's name, which some clients read
        "parent": next((worker.names[0] for worker in workers if name in worker.adapters), None),  # vLLM's too
        "type": "model",
        "lifecycle": "active",
        "display_name": name,
        "created_at": datetime.fromtimestamp(services.started, UTC).isoformat(),
        "max_input_tokens": min(limits, default=None),
    }
