"""The routes that describe the server: health, readiness, status and metrics."""

from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response

from gateway.api.http import Call, json_reply
from gateway.errors import ApiError
from gateway.fleet.worker import Worker


async def health(call: Call) -> Response:
    return json_reply({"status": "ok"})


async def ready(call: Call) -> Response:
    if call.services.fleet.ready:
        return json_reply({"status": "ready"})
    error = ApiError("No worker is ready yet. See /status.", status=503, code="no_worker")
    return json_reply(error.body, error.status, error.headers)  # not raised, since a probe is no failed request


async def status(call: Call) -> Response:
    await call.services.monitor.refresh()
    fleet = call.services.fleet
    return json_reply({"ready": fleet.ready, "workers": [_worker(worker) for worker in fleet.workers]})


async def metrics(call: Call) -> Response:
    await call.services.monitor.refresh()
    return Response(generate_latest(call.services.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _worker(worker: Worker) -> dict[str, Any]:
    entry = {
        "id": worker.id,
        "model": worker.names[0] if worker.names else None,
        "state": worker.state,
        "reason": worker.reason,
        "pid": worker.pid,
        "restarts": worker.restarts,
        "devices": worker.label,
        "device_map": None,
        "dtype": None,
        **worker.stats.model_dump(include={"running", "waiting", "kv_usage"}),
    }
    if worker.handshake is not None:
        entry |= worker.handshake.model_dump(include={"task", "fingerprint", "max_context"})
        entry |= worker.handshake.deployment.model_dump()
    return entry
