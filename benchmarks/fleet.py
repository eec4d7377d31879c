"""What the gateway does for a fleet: the pause after a kill, routing, fair sharing, and thousands of streams."""

import asyncio
import os
import random
import signal
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import click
import httpx

from benchmarks.servers import BATON, SMOL, Running, machine, running
from gateway.bench import load
from gateway.bench.workloads import WORDS, Messages

SERVE = [*BATON, "serve", SMOL]
KEYS = (
    "[[keys]]\nname = 'flood'\nkey = 'flood-key-0123456789'\n[[keys]]\nname = 'other'\nkey = 'other-key-0123456789'\n"
)
rng = random.Random(0)


def chat(words: int) -> Messages:
    return [{"role": "user", "content": " ".join(rng.choices(WORDS, k=words)) + "\nWrite a very long story."}]


async def ask(target: load.Target, messages: Messages, max_tokens: int) -> load.Timing:
    async with target.client(certificates=False) as client:  # plain HTTP, and loading them is slow
        return await load.ask(client, target, messages, max_tokens)


def workers(server: Running) -> list[dict]:
    """Once they are all ready."""
    while True:
        found = httpx.get(f"{server.url}/status", trust_env=False).json()["workers"]
        if all(each["state"] == "ready" for each in found):
            return found
        time.sleep(0.2)


async def pause() -> None:
    with running([*SERVE, "--devices", "cpu,cpu"]) as server:
        for _ in range(3):
            workers(server)
            answer = asyncio.create_task(ask(server.target(), chat(200), 150))
            await asyncio.sleep(2.5)
            os.kill(next(each["pid"] for each in workers(server) if each["running"]), signal.SIGKILL)
            reply = await answer
            longest = max(b - a for a, b in pairwise(reply.arrivals))
            print(f"pause after a kill: {longest:.2f} s; the prompt first took {reply.arrivals[0] - reply.sent:.2f} s")


async def routing() -> None:
    await _routing(chats=24, turns=5)
    await _routing(chats=20, turns=10)


async def _routing(chats: int, turns: int, clients: int = 4) -> None:
    """The chats overflow one worker's cache but fit in two, and others' turns come between a chat's own."""
    speeds = {}
    for mode in ("least-loaded", "prefix"):
        with running([*SERVE, "--devices", "cpu,cpu", "--kv-memory", "240MiB", "--routing", mode]) as server:
            kv_tokens = workers(server)[0]["kv_tokens"]
            rng.seed(0)
            queue, replies = [chat(500) for _ in range(chats)], []

            async def user(queue: list[Messages] = queue, replies: list[load.Timing] = replies) -> None:
                while queue:
                    messages = queue.pop(rng.randrange(min(len(queue), chats // 2)))
                    replies.append(reply := await ask(server.target(), messages, 24))
                    if len(messages) < 2 * turns - 1:
                        queue.append([*messages, {"role": "assistant", "content": reply.text}, *chat(12)])

            began = time.perf_counter()
            await asyncio.gather(*(user() for _ in range(clients)))
            result = load.summarise(replies, time.perf_counter() - began)
            speeds[mode], cached = result["tokens_per_s"], result["cached_tokens"] / result["prompt_tokens"]
            held = sum(sorted(reply.usage["total_tokens"] for reply in replies)[-chats:])
            print(f"{mode}: {speeds[mode]} tokens/s, {cached:.0%} cached; {held} tokens of chats, {kv_tokens} a cache")
    print(f"prefix routing, {chats} chats of {turns} turns: {speeds['prefix'] / speeds['least-loaded']:.2f} times")


async def fairness(flooders: int = 200, probes: int = 15) -> None:
    async def first_token(target: load.Target, words: int) -> float:
        times = []
        for _ in range(probes):
            await asyncio.sleep(rng.uniform(0.5, 1.5))
            reply = await ask(target, chat(words), 4)
            times.append(reply.arrivals[0] - reply.sent)
        return statistics.median(times)

    async def flood(target: load.Target) -> None:
        while True:
            await ask(target, chat(200), rng.randint(16, 128))

    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "baton.toml")).write_text(KEYS)
        with running([*SERVE, "--devices", "cpu", "--config", str(config)]) as server:
            flooder, other = (replace(server.target(), api_key=f"{name}-key-0123456789") for name in ("flood", "other"))
            idle = {words: await first_token(other, words) for words in (32, 200)}
            tasks = [asyncio.create_task(flood(flooder)) for _ in range(flooders)]
            await asyncio.sleep(30)
            for words, calm in idle.items():
                busy = await first_token(other, words)
                print(
                    f"first token, {words} words: {calm:.3f} s idle, {busy:.3f} s in a flood: {busy / calm:.1f} times"
                )
            assert not any(task.done() for task in tasks), "the flood was refused"
            for task in tasks:
                task.cancel()


async def streams(count: int = 2000) -> None:
    from tests.support.scripted import ScriptedWorker

    with ScriptedWorker(0.1) as first, ScriptedWorker(0.1) as second:
        command = [*BATON, "gateway", "--worker", first.url, "--worker", second.url, "--max-queue", str(count)]
        with running(command) as server:
            workers(server)
            jobs = [asyncio.create_task(load.run(server.target(), [chat(20) for _ in range(count)], count, 200))]
            most = megabytes = 0
            while not (await asyncio.wait(jobs, timeout=1))[0]:
                found = await asyncio.to_thread(workers, server)
                most = max(most, sum(each["running"] + each["waiting"] for each in found))
                megabytes = max(megabytes, server.process.memory_info().rss // 10**6)
            result = await jobs[0]
            print(f"{result['requests']} streams, {most} open at once: {result['tokens']} tokens; {megabytes} MB")


PARTS = {part.__name__: part for part in (pause, routing, fairness, streams)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts: list[str]) -> None:
    print(machine())
    for name in parts or PARTS:
        asyncio.run(PARTS[name]())


if __name__ == "__main__":
    main()
