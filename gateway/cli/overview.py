"""/status, as text for a terminal."""

import time

import click

from gateway.cli.remote import Json, printable
from workers.common.units import format_size

COLUMNS = ("WORKER", "STATE", "MODEL", "DTYPE", "RUNNING", "QUEUED", "KV CACHE", "RESTARTS")
COLOURS = {"ready": "green", "sleeping": "blue", "down": "red"}  # and yellow for one that is on its way
LAST_FAILOVERS = 5
DATABASE_OUT = "The database is out, so this gateway enforces the limits alone and keeps usage in memory. See its log."


def overview(url: str, status: Json) -> str:
    workers = status["workers"]
    ready = sum(worker["state"] in ("ready", "sleeping", "waking") for worker in workers)
    asleep = sum(worker["state"] == "sleeping" for worker in workers)
    served = status["number_of_served_request_until_last_up_time"]
    counts = (
        f"Workers ready: {ready} of {len(workers)}{f', {asleep} asleep' if asleep else ''}. Answers served: {served}."
    )
    lines = [printable(f"{url} is {status['status'].lower()}. {counts}")]
    if status.get("database_out"):  # which an older server doesn't report
        lines.append(f"WARNING: {DATABASE_OUT}")

    rows = [[printable(cell) for cell in _row(worker)] for worker in workers]
    widths = [max(map(len, column)) for column in zip(COLUMNS, *rows, strict=True)]
    if workers:
        lines += ["", click.style("  ".join(map(str.ljust, COLUMNS, widths)).rstrip(), bold=True)]
    for worker, row in zip(workers, rows, strict=True):
        name, state, *rest = map(str.ljust, row, widths)
        lines.append("  ".join([name, click.style(state, fg=COLOURS.get(worker["state"], "yellow")), *rest]).rstrip())
        lines += [f"  {printable(line)}" for line in _details(worker)]

    if failovers := status["failovers"][-LAST_FAILOVERS:]:
        lines += ["", click.style("LAST FAILOVERS", bold=True)]
    for each in failovers:
        when = time.strftime("%b %d %H:%M:%S", time.localtime(each["time"]))
        event = f"an answer left {each['worker']} after {each['tokens']} tokens"
        lines.append(printable(f"{when}  {event}: {each['reason']}"))
    return "\n".join(lines)


def _row(worker: Json) -> list[str]:
    dtype = worker.get("quantization") or worker["dtype"]
    has_cache = worker.get("kv_tokens") and worker["state"] in ("ready", "draining")
    cache = f"{worker['kv_usage']:.0%} of {worker['kv_tokens']:,}" if has_cache else None
    cells = [worker["id"], worker["state"], worker["model"], dtype, worker["running"], worker["waiting"], cache]
    return ["-" if cell is None else str(cell) for cell in [*cells, worker["restarts"]]]


def _details(worker: Json) -> list[str]:
    facts: dict[str, list[str]] = {}
    for share in worker.get("placement", []):
        layers = "the whole model" if share["modules"] == "all" else share["modules"]
        rank = "" if share.get("rank") is None else f"rank {share['rank']} with "
        facts.setdefault(share["device"], []).append(f"{rank}{layers} ({format_size(share['weight_bytes'])})")
    for use in worker["device_use"]:
        if use["used_bytes"] and use["total_bytes"]:
            memory = f"{format_size(use['used_bytes'])} of {format_size(use['total_bytes'])} in use"
            facts.setdefault(use["device"], []).append(memory)
        if use["utilization"] is not None:
            facts.setdefault(use["device"], []).append(f"{use['utilization']:.0%} busy")
    lines = [worker["reason"]] if worker["reason"] else []
    if timeout := worker.get("idle_timeout"):
        lines.append(f"sleeps after {timeout:g} s idle, and then holds no memory")
    lines += [f"{device}: {', '.join(parts)}" for device, parts in facts.items()]
    if adapters := worker.get("adapters", []):
        lines.append(f"adapters: {', '.join(each['name'] for each in adapters)}")
    return lines + [f"WARNING: {warning}" for each in (worker, *adapters) for warning in each.get("warnings", [])]
