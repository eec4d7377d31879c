"""One key floods a real server in several ways. Prints what that costs another key, and the gateway's memory.

Linux only.
"""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import httpx

from benchmarks.servers import BATON, SMOL, Running, machine, running

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEYS = json.dumps([{"name": name, "key": name} for name in ("flood", "other")])
NUMBERS = count()


def chat(text: str = "Tell me a story.", **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields


def schema_chat(properties: int) -> dict[str, Any]:
    """Each has a schema that is new to the server."""
    own = next(NUMBERS)
    fields = {f"p{own}_{at}": {"type": "string", "pattern": f"^[a-z]{{{at % 9}}}{at}$"} for at in range(properties)}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return chat(structured_outputs={"json": schema})


async def post(http: httpx.AsyncClient, key: str, path: str, body: dict[str, Any] | bytes) -> tuple[int, float]:
    content, began = body if isinstance(body, bytes) else json.dumps(body), time.perf_counter()
    reply = await http.post(path, content=content, headers={"x-api-key": key})
    return reply.status_code, time.perf_counter() - began


def health(url: str) -> float:
    """Apart from the flood's client, whose own pool is slow when it has many connections."""
    began = time.perf_counter()
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("GET", "/health")
        connection.getresponse().read()
    return time.perf_counter() - began


async def flood(
    http: httpx.AsyncClient, name: str, path: str, bodies: list[dict[str, Any]], other: Callable[[], dict[str, Any]]
) -> None:
    async def probe() -> None:
        while True:
            probes.append(await asyncio.to_thread(health, str(http.base_url)))
            await asyncio.sleep(0.05)

    probes: list[float] = []
    idle = min([(await post(http, "other", CHAT, other()))[1] for _ in range(3)])
    prober = asyncio.create_task(probe())
    tasks = [asyncio.create_task(post(http, "flood", path, json.dumps(body).encode())) for body in bodies]
    await asyncio.sleep(1)
    status, seconds = await post(http, "other", CHAT, other())
    left = sum(not task.done() for task in tasks)
    statuses = Counter(status for status, _ in await asyncio.gather(*tasks))
    prober.cancel()
    print(
        f"{name}: {dict(statuses)}. The other key got {status} in {seconds:.2f} s ({idle:.2f} s when idle), "
        f"with {left} unfinished. The slowest /health took {max(probes):.2f} s."
    )


async def echo(http: httpx.AsyncClient) -> None:
    for n in (1, 8):
        body = {"prompt": [100 + next(NUMBERS), *range(1000, 1511)], "echo": True, "logprobs": 1, "max_tokens": 1}
        print(f"Echo of 512 tokens, n={n}: {(await post(http, 'other', COMPLETIONS, body | {'n': n}))[1]:.2f} s")


async def bodies(http: httpx.AsyncClient, server: Running) -> None:
    def memory(field: str) -> int:
        return int((process / "status").read_text().partition(f"{field}:")[2].split()[0]) >> 10

    process = Path(f"/proc/{server.process.pid}")
    start, size = json.dumps(chat()).encode()[:-1] + b', "metadata": ', 8_000_000
    for name, content in {
        "plain text": start + b'"%s"}' % (b"a" * size),
        "backslashes after a BOM": b"\xef\xbb\xbf" + start + b'"%s"}' % (b"\\" * size),
        "backslashes, cut short": start + b'"' + b"\\" * size,
        "half pairs": start + b'"%s"}' % (rb"\ud83e" * (size // 6)),
        "brackets in a text": start + b'"%s"}' % (rb"\"[{a" * (size // 5)),
        "token ids": start + b"[%s1]}" % (b"12345," * (size // 6)),
        "fractions": start + b"[%s1]}" % (b"0.5," * (size // 4)),
    }.items():
        (process / "clear_refs").write_text("5")  # resets the peak
        before = memory("VmRSS")
        status, seconds = await post(http, "other", CHAT, content)
        print(f"8 MB of {name}: {status} in {seconds:.2f} s, and {memory('VmHWM') - before} MiB more at the peak")


async def measure(server: Running, burst: int) -> None:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=server.url, timeout=900, limits=limits, trust_env=False) as http:
        await bodies(http, server)
        await echo(http)
        await flood(http, "40 large schemas", CHAT, [schema_chat(2000) for _ in range(40)], lambda: schema_chat(1))
        texts = [{"prompt": "some words " * 45_000}] * 16
        await flood(http, "16 /tokenize of 500 KB", "/tokenize", texts, lambda: chat(" " * 17_000 + "Hello."))
        for size in (10, burst):
            await flood(http, f"{size} chats of n=128", CHAT, [chat(n=128, max_tokens=8)] * size, chat)


@click.command(help=__doc__)
@click.argument("model", default=SMOL)
@click.option("--burst", default=150, show_default=True, help="Chats of n=128 in the larger burst.")
def main(model: str, burst: int) -> None:
    print(machine())
    with running([*BATON, "serve", model, "--devices", "cpu", "--keys", KEYS]) as server:
        asyncio.run(measure(server, burst))


if __name__ == "__main__":
    main()
