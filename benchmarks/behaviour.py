"""Baton against itself: speculation, pauses behind a long prompt, growth with load, and memory."""

import asyncio
import dataclasses
import statistics
from itertools import pairwise

import click
import httpx

from benchmarks.servers import BATON, SMOL, Running, machine, measure, running, warm
from gateway.bench import load
from gateway.bench.workloads import WORKLOADS, Workload

SERVE = [*BATON, "serve", SMOL, "--devices", "cpu"]
CODE = '''def summarise(orders, tax_rate):
    """Add up the orders of each customer, with tax."""
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        if order.coupon is not None:
            price -= order.coupon.value
        totals[order.customer] = totals.get(order.customer, 0) + price * (1 + tax_rate)
    ranking = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for customer, total in ranking:
        print(f"{customer}: {total:.2f}")
    return ranking
'''
COPY = [{"role": "user", "content": f"```python\n{CODE}```\nRewrite this code with the function renamed to `report`."}]


def speculation(rounds: int = 4) -> None:
    """Both servers stay up and take turns, with the same prompts and seeds, so that both write the same answers."""
    with running([*SERVE, "--no-speculate"]) as off, running([*SERVE, "--speculate"]) as on:

        def speed(server: Running, name: str, seed: int) -> float:
            if name == "copy":
                result = asyncio.run(load.run(server.target(temperature=0), [COPY], 1, 160))
            else:
                result = measure(server.target(ignore_eos=True, seed=seed), WORKLOADS[name], seed)
            return float(result["tokens_per_s"])

        warm(off.target())
        warm(on.target())
        for name in ("copy", "single", "batch", "agent"):
            ratios = []
            for seed in range(rounds):
                speeds = {each.url: speed(each, name, seed) for each in ((on, off) if seed % 2 else (off, on))}
                ratios.append(speeds[on.url] / speeds[off.url])
            print(
                f"speculation on {name}: {statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
            )


async def _pause(server: Running) -> None:
    target = server.target()
    (long,) = Workload(1, 1, 0, 4000 - 37, 1).chats(7)  # the template and the request add 37 tokens
    async with target.client() as client:
        talkers = [asyncio.create_task(load.ask(client, target, chat, 300)) for chat in WORKLOADS["single"].chats(7)]
        await asyncio.sleep(1.5)
        reader = await load.ask(client, target, long, 8)
        replies = await asyncio.gather(*talkers)
    prefill = reader.arrivals[0] - reader.sent
    longest = max(after - before for reply in replies for before, after in pairwise(reply.arrivals))
    tokens = reader.usage["prompt_tokens"]
    print(f"a prompt of {tokens} tokens took {prefill:.2f} s; longest pause {longest:.3f} s ({longest / prefill:.1%})")


def pause() -> None:
    with running([*SERVE, "--no-speculate"]) as server:
        warm(server.target())
        asyncio.run(_pause(server))


def growth() -> None:
    few, short = Workload(6, 6, 0, 100, 32), Workload(1, 1, 0, 700 - 37, 1)
    shapes = {
        "6 clients": few,
        "60 clients": dataclasses.replace(few, clients=60, requests=60),
        "a prompt of 700": short,
        "a prompt of 7,000": dataclasses.replace(short, own_words=7000 - 37),
    }
    for name, shape in shapes.items():
        with running([*SERVE, "--no-speculate"]) as server:
            warm(server.target())
            (worker,) = server.process.children()
            before = worker.memory_info().rss
            seconds = measure(server.target(), shape)["seconds"]
            print(f"{name}: {seconds:.2f} s, {(worker.memory_info().rss - before) / 1e6:.0f} MB more in the worker")


def memory() -> None:
    """A small cache, so that the workloads fill it."""
    with running([*SERVE, "--dtype", "float32", "--kv-memory", "256MiB"]) as server:
        for name in ("batch", "agent"):
            measure(server.target(), WORKLOADS[name])
        (status,) = httpx.get(f"{server.url}/status", trust_env=False).json()["workers"]
        (worker,) = server.process.children()
        weights, kv, total = status["weight_bytes"] / 1e6, status["kv_bytes"] / 1e6, worker.memory_info().rss / 1e6
        print(f"worker: {total:.0f} MB = {weights:.0f} of weights + {kv:.0f} of KV + {total - weights - kv:.0f}")
        print(f"gateway: {server.process.memory_info().rss / 1e6:.0f} MB")


PARTS = {part.__name__: part for part in (speculation, pause, growth, memory)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts: list[str]) -> None:
    print(machine())
    for name in parts or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
