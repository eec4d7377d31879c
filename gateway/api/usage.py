"""GET /admin/usage, which has every key's usage, and GET /v1/usage, which has the caller's own."""

from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.access.report import UsageQuery, as_csv, report
from gateway.api.replies import Json, json_reply
from gateway.errors import ApiError
from gateway.requests.services import Services
from workers.common.fair_pool import in_thread

IN_MEMORY = "This is only what this gateway has served since it started. To keep usage, give it a --database."
PARTIAL = "The database is out, so this is only the usage that this gateway has yet to write. Try again soon."
HEADERS = {"cache-control": "no-store"}


async def own(services: Services, caller: Caller, query: UsageQuery) -> Response:
    if query.key not in (None, caller.key.name):
        message = "A key can see only its own usage. For another's, send the admin key to /admin/usage."
        raise ApiError(message, "key", status=403, code="admin_key_required")
    return await everyone(services, caller, query.model_copy(update={"key": caller.key.name}))


async def everyone(services: Services, caller: Caller, query: UsageQuery) -> Response:
    ledger, wanted = services.records.ledger, query.selection
    usage, is_whole = await ledger.usage(wanted)
    body = await in_thread(report, usage, wanted, query.groups)
    if query.format == "json":
        warning = IN_MEMORY if ledger.database is None else None if is_whole else PARTIAL
        rest = {"budgets": _budgets(services, query.key), "partial": not is_whole, "warning": warning}
        return json_reply(body | rest, headers=HEADERS)
    if not is_whole:  # a sheet has no place for a warning
        message = "The database is out, so rows would be missing. Try again soon."
        raise ApiError(message, status=503, code="database_unavailable")
    name = {"content-disposition": f'attachment; filename="usage-{wanted.since}-{wanted.until}.csv"'}
    return Response(await in_thread(as_csv, body["rows"], query.groups), media_type="text/csv", headers=HEADERS | name)


def _budgets(services: Services, key: str | None) -> list[Json]:
    spent, quotas = services.records.ledger.meter.spent, services.keys.quotas
    return [
        {
            "key": name,
            "period": budget.period,
            "limit": budget.limit,
            "used": (used := budget.used(spent[name])),
            "remaining": max(0, budget.limit - used),
            "resets_at": int(budget.resets_at().timestamp()),
        }
        for name in sorted(quotas)
        if key in (None, name)
        for budget in quotas[name].budgets
    ]
