"""The routes that describe the server: health, readiness, status and metrics."""

import time
from collections import Counter
from collections.abc import Collection
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector
from starlette.responses import Response

from gateway.access.admission import permitted_names
from gateway.access.keys import Caller
from gateway.api.replies import json_reply
from gateway.api.route import PathParams
from gateway.errors import ApiError
from gateway.fleet.worker import Rest, Worker
from gateway.requests.services import Services


async def health(services: Services, caller: Caller, path: PathParams) -> Response:
    return json_reply({"status": "ok"})


async def ready(services: Services, caller: Caller, path: PathParams) -> Response:
    if services.fleet.ready:
        return json_reply({"status": "ready"})
    if services.fleet.stopping:
        error = ApiError("The server is stopping. Use another gateway.", status=503, code="shutting_down")
    else:
        error = ApiError("No worker is ready yet. See /status.", status=503, code="no_worker")
    return json_reply(error.body, error.status, error.headers)  # not raised, since a probe is no failed request


async def status(services: Services, caller: Caller, path: PathParams) -> Response:
    """The fleet's state. A key that is limited to some models sees only their workers, failovers and totals."""
    key = caller.key
    await services.monitor.refresh()
    fleet, series = services.fleet, services.metrics
    names = None if key.models is None else permitted_names(fleet, key)
    workers = [worker for worker in fleet.workers if names is None or any(name in names for name in worker.all_names)]
    if names is not None:
        known = {name for worker in workers for name in (worker.names[0], *worker.adapters)}
        names = [name for name in names if name in known]  # what series and failovers go by
    loading = not fleet.workers or any(worker.phase == "loading" for worker in fleet.workers)
    body = {
        "ready": fleet.ready,
        "time": time.time(),
        "workers": [_worker(worker) | {"adapters": _adapters(worker, names)} for worker in workers],
        "allowed_models": names,  # a key may have an adapter, and not its worker's base model
        "database_out": services.records.is_out(),
        "failovers": [each._asdict() for each in services.failovers if names is None or each.model in names],
        "latency": {
            "first_token": _latency(series.first_token, names),
            "between_tokens": _latency(series.between_tokens, names),
        },
        # The rest is for clients of EasyDeL's PyTorch server, and has its types.
        "status": "Ready" if fleet.ready else "Loading" if loading else "Unavailable",
        "server_config": services.config.settings.public(),
        "number_of_served_request_until_last_up_time": str(int(_total(series.finished, "_total", names))),
        **gpu_summary(workers),
    }
    return json_reply(body)


async def metrics(services: Services, caller: Caller, path: PathParams) -> Response:
    await services.monitor.refresh()
    return Response(generate_latest(services.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _worker(worker: Worker) -> dict[str, Any]:
    entry = {
        "id": worker.id,
        "model": worker.names[0] if worker.names else None,
        "state": worker.phase,
        "reason": worker.reason,
        "pid": worker.pid,
        "restarts": worker.restarts,
        "idle_timeout": worker.idle_timeout,
        "wakes": worker.wakes,
        "making_way": worker.rest is Rest.YIELDING,
        "devices": worker.label,
        "device_map": None,
        "dtype": None,
        "device_use": [] if worker.state == "down" else [use.model_dump() for use in worker.devices],
        **worker.stats.model_dump(include={"running", "waiting", "kv_usage", "prompt_tokens", "generation_tokens"}),
    }
    entry["waiting"] += len(worker.waiters)
    if worker.handshake is not None:
        entry |= worker.handshake.model_dump(include={"task", "fingerprint", "max_context"})
        entry |= worker.handshake.deployment.model_dump()
        entry["warnings"] += [worker.mismatch] if worker.mismatch else []
    return entry


def _adapters(worker: Worker, names: Collection[str] | None) -> list[dict[str, Any]]:
    shown = {
        name: worker.held.get(digest) for name, digest in worker.adapters.items() if names is None or name in names
    }
    return [{"name": name, **(info.model_dump(exclude={"folder"}) if info else {})} for name, info in shown.items()]


def _latency(histogram: Collector, models: Collection[str] | None) -> dict[str, float]:
    return {"count": _total(histogram, "_count", models), "seconds": _total(histogram, "_sum", models)}


def _total(series: Collector, suffix: str, models: Collection[str] | None) -> float:
    samples = [sample for family in series.collect() for sample in family.samples if sample.name.endswith(suffix)]
    return sum(sample.value for sample in samples if models is None or sample.labels["model_name"] in models)


def gpu_summary(workers: list[Worker]) -> dict[str, Any]:
    """EasyDeL's view: how many GPUs there are, the GiB that each has, and how much of it models may use."""
    budgets: Counter[tuple[str, str]] = Counter()
    sizes: dict[tuple[str, str], int] = {}
    for worker in workers:
        machine = "" if worker.label else worker.id  # workers that something else runs may each have a cuda:0
        sizes |= {(machine, use.device): use.total_bytes for use in worker.devices if use.total_bytes}
        for share in worker.handshake.deployment.placement if worker.handshake else ():
            if share.device not in ("cpu", "disk"):
                budgets[machine, share.device] += share.budget_bytes or 0
    return {
        "devices": str(len(budgets)),
        "device_sharding": [round(sizes.get(gpu, budget) / 2**30, 2) for gpu, budget in budgets.items()],
        "max_memory": {str(index): f"{budget // 2**30}GiB" for index, budget in enumerate(budgets.values())},
    }
