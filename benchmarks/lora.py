"""Sixteen clients on eight adapters, of rank 16 on every linear layer, against sixteen on the base model.

One server takes both loads in turns, and each round has new prompts. Other arguments go to `baton serve`.
"""

import asyncio
import secrets
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import median

import click
import torch
from transformers import AutoModelForCausalLM

from benchmarks.servers import BATON, SMOL, Running, machine, running
from gateway.bench import load
from gateway.bench.workloads import Workload
from tests.support.loras import save_lora

ADAPTERS, RANK = 8, 16
SHAPE = Workload(clients=16, requests=16, shared_words=0, own_words=32, max_tokens=128)


async def speeds(server: Running, names: list[str]) -> tuple[float, float]:
    """Tokens for each second, and for each second of the server's CPU time, which other programs disturb less."""
    pairs = zip(SHAPE.chats(secrets.randbits(32)), cycle(names))
    async with server.target().client() as client:
        began, used = time.perf_counter(), server.cpu_seconds()
        replies = await asyncio.gather(
            *(load.ask(client, server.target(name), chat, SHAPE.max_tokens) for chat, name in pairs)
        )
    tokens = sum(reply.usage["completion_tokens"] for reply in replies)
    return tokens / (time.perf_counter() - began), tokens / (server.cpu_seconds() - used)


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--model", default=SMOL, show_default=True)
@click.option("--rounds", default=5, show_default=True)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def main(model: str, rounds: int, arguments: tuple[str, ...]) -> None:
    names = [f"adapter-{number}" for number in range(ADAPTERS)]
    with tempfile.TemporaryDirectory() as folder:
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)  # PEFT saves float32 all the same
        for seed, name in enumerate(names):
            save_lora(base, Path(folder, name), seed, size=0.01, r=RANK, lora_alpha=RANK)
        del base
        flags = [f"--lora={name}={Path(folder, name)}" for name in names]
        with running([*BATON, "serve", model, "--name=base", *flags, *arguments]) as server:
            asyncio.run(speeds(server, ["base", *names]))  # to warm up
            found = [[asyncio.run(speeds(server, each)) for each in (["base"], names)] for _ in range(rounds)]
    print(f"{model} on {machine()}, medians of {rounds} rounds.\n")
    print("| Tokens for each | Base | Adapters | Share | Its range |\n|---|--:|--:|--:|--:|")
    for at, unit in enumerate(("second", "CPU second")):
        plain, adapted = ([pair[side][at] for pair in found] for side in (0, 1))
        shares = sorted(second / first for first, second in zip(plain, adapted, strict=True))
        figures = f"{median(plain):.0f} | {median(adapted):.0f} | {median(shares):.0%}"
        print(f"| {unit} | {figures} | {shares[0]:.0%} to {shares[-1]:.0%} |")


if __name__ == "__main__":
    main()
