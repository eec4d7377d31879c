"""What a database adds to the gateway's cost, against a scripted worker. It starts a PostgreSQL of its own."""

import contextlib
import dataclasses
import json
import statistics
import tempfile
import time
from collections import defaultdict

import click
import httpx

from benchmarks.servers import BATON, SMOL, Running, machine, measure, running, warm
from gateway.bench.workloads import WORKLOADS
from tests.support.postgres import Postgres
from tests.support.scripted import ScriptedWorker

LOAD = dataclasses.replace(WORKLOADS["relay"], requests=384)
LIMITS = dict.fromkeys(("requests_per_minute", "tokens_per_minute", "tokens_per_day"), 10**12)
KEYS = [{"name": "free", "key": "free"}, {"name": "limited", "key": "limited", **LIMITS}]


def cpu_per_request(gateway: Running) -> float:
    before = gateway.cpu_seconds()
    measure(gateway.target("scripted"), LOAD)
    return (gateway.cpu_seconds() - before) / LOAD.requests


def lone_request(gateway: Running) -> float:
    """The median time of a one-token answer, with nothing else going on."""
    body, times = {"messages": [{"role": "user", "content": "Count."}], "max_tokens": 1}, []
    with httpx.Client(trust_env=False, headers={"x-api-key": gateway.api_key or ""}) as client:
        for _ in range(30):
            began = time.perf_counter()
            client.post(f"{gateway.url}/v1/chat/completions", json=body).raise_for_status()
            times.append(time.perf_counter() - began)
            time.sleep(0.02)
    return statistics.median(times)


@click.command(help=__doc__)
@click.option("--rounds", default=3)
def main(rounds: int) -> None:
    print(machine())
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(ScriptedWorker(0.001, tokenizer=SMOL))
        urls = {
            "none": "none",
            "SQLite": f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/baton.db",
            "PostgreSQL": stack.enter_context(Postgres()).new_database(),
        }
        cases: dict[str, Running] = {}
        for name, url in urls.items():
            command = [*BATON, "gateway", "--worker", worker.url, "--keys", json.dumps(KEYS), "--database", url]
            gateway = stack.enter_context(running(command))
            cases |= {f"{name}, {key} key": dataclasses.replace(gateway, api_key=key) for key in ("free", "limited")}
        results = defaultdict(list)
        for _ in range(rounds):
            for name, gateway in cases.items():
                warm(gateway.target("scripted"))
                results[name].append((cpu_per_request(gateway), lone_request(gateway)))
    medians = {name: [statistics.median(each) for each in zip(*runs, strict=True)] for name, runs in results.items()}
    for name, (cpu, wait) in medians.items():
        ratio = cpu / medians["none, free key"][0]
        print(f"{name}: {1000 * cpu:.2f} ms of CPU a request ({ratio:.2f} times); {1000 * wait:.1f} ms for a lone one")


if __name__ == "__main__":
    main()
