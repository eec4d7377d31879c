"""Time to the first token, and the server's memory, for a model that sleeps. Linux only.

    python -m benchmarks.waking [MODEL] [--rounds N] [flags of baton serve]

Memory is summed over the gateway and its descendants: as RSS, which counts shared pages once for each, and as PSS.
"""

import argparse
import os
import statistics
import time

import httpx

from benchmarks.servers import BATON, SMOL, Running, machine, running
from workers.common.units import format_size

IDLE_SECONDS = 2


def first_token(server: Running, number: int) -> float:
    body = {"messages": [{"role": "user", "content": f"{number}: name a river."}], "max_tokens": 8, "stream": True}
    with httpx.Client(trust_env=False, timeout=600) as http:
        began = time.monotonic()
        with http.stream("POST", f"{server.url}/v1/chat/completions", json=body | {"logprobs": True}) as reply:
            arrivals = [time.monotonic() for line in reply.raise_for_status().iter_lines() if '"logprob"' in line]
    return arrivals[0] - began


def memory(server: Running) -> str:
    readings = [each.memory_full_info() for each in (server.process, *server.process.children(recursive=True))]
    rss, pss = sum(each.rss for each in readings), sum(each.pss for each in readings)
    return f"RSS {format_size(rss)}, PSS {format_size(pss)}, in {len(readings)} processes"


def wait_for_sleep(server: Running) -> None:
    with httpx.Client(trust_env=False) as http:
        while any(worker["state"] != "sleeping" for worker in http.get(f"{server.url}/status").json()["workers"]):
            time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    began = time.monotonic()
    with running([*BATON, "serve", options.model, "--idle-timeout", str(IDLE_SECONDS), *flags]) as server:
        start, asleep, awake, work = time.monotonic() - began, [], [], []
        for number in range(options.rounds):
            wait_for_sleep(server)
            before = server.cpu_seconds()
            asleep.append(first_token(server, 2 * number))
            work.append(server.cpu_seconds() - before)
            awake.append(first_token(server, 2 * number + 1))
        held = memory(server)
        wait_for_sleep(server)
        print(f"{options.model} on {machine()}; the server started in {start:.1f} s")
        for name, times, size in ("awake", awake, held), ("asleep", asleep, memory(server)):
            print(f"{name}: first token in {statistics.median(times):.2f} s, at worst {max(times):.2f} s; {size}")
        print(f"A wake and its 8 tokens took {statistics.median(work):.2f} s of CPU. Load: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
