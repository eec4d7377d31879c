"""Sends streamed chats, and times what comes back."""

import asyncio
import math
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import httpx
import orjson

from gateway.bench.workloads import SAMPLING, Messages

PERCENTILES = (50, 90, 99)


class BenchError(Exception):
    """A failed request, after which a run has no honest result."""


@dataclass(frozen=True)
class Target:
    """The server to measure, and how to call it."""

    url: str  # up to and including /v1
    model: str | None = None
    api_key: str | None = None
    fields: dict[str, Any] = field(default_factory=lambda: {"ignore_eos": True})  # added to every request
    timeout: float = 600  # seconds of silence

    def client(self, certificates: ssl.SSLContext | bool = True) -> httpx.AsyncClient:
        headers = {"connection": "close"}  # some servers close it anyway, just as the next request is sent
        if self.api_key:
            headers["authorization"] = f"Bearer {self.api_key}"
        return httpx.AsyncClient(
            base_url=self.url, headers=headers, timeout=self.timeout, verify=certificates, trust_env=False
        )


@dataclass
class Timing:
    """What was measured of one answer."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # of each chunk that had text
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)


async def first_model(target: Target) -> str:
    try:
        async with target.client() as client:
            response = await client.get("models")
        return str(response.raise_for_status().json()["data"][0]["id"])
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        problem = str(error).partition("\n")[0] or type(error).__name__
        fix = "Check the URL and key, or start a server with `baton serve`."
        raise BenchError(f"Could not list the models at {target.url}: {problem}. {fix}") from None


async def ask(client: httpx.AsyncClient, target: Target, messages: Messages, max_tokens: int) -> Timing:
    body: dict[str, Any] = {"model": target.model, "messages": messages, "max_tokens": max_tokens, **SAMPLING}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **target.fields}
    reply, rest = Timing(time.perf_counter()), b""
    try:
        async with client.stream("POST", "chat/completions", json=body) as response:
            if response.status_code != 200:
                problem = (await response.aread())[:500].decode(errors="replace")
                raise BenchError(f"The server answered {response.status_code}: {problem}")
            async for data in response.aiter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        _note(reply, orjson.loads(line[5:]))
    except (httpx.HTTPError, httpx.InvalidURL, orjson.JSONDecodeError) as error:
        raise BenchError(f"A request to {target.url} failed: {str(error) or type(error).__name__}") from None
    if "completion_tokens" not in reply.usage:
        raise BenchError("A stream ended without `usage`, so its tokens can't be counted.")
    return reply


def _note(reply: Timing, chunk: dict[str, Any]) -> None:
    if chunk.get("error"):
        raise BenchError(f"A stream ended in an error: {chunk['error']}")
    reply.usage = chunk.get("usage") or reply.usage
    for choice in chunk.get("choices") or []:
        delta = choice.get("delta") or {}
        if text := delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning"):
            reply.arrivals.append(time.perf_counter())
            reply.text += text


async def run(
    target: Target, chats: list[Messages], clients: int, max_tokens: int, progress: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    pending, replies = iter(chats), []
    certificates = ssl.create_default_context()

    async def user() -> None:
        async with target.client(certificates) as client:  # one each, since a shared pool is slow when large
            for messages in pending:
                replies.append(await ask(client, target, messages, max_tokens))
                progress()

    began = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(user())
    except* BenchError as failures:
        raise failures.exceptions[0] from None
    return summarise(replies, time.perf_counter() - began)


def summarise(replies: list[Timing], seconds: float) -> dict[str, Any]:
    """A run's figures. A chunk may hold several tokens, so the time between tokens is each answer's mean."""
    tokens = sum(reply.usage["completion_tokens"] for reply in replies)
    spoken = [reply for reply in replies if reply.arrivals]
    paces = [
        (reply.arrivals[-1] - reply.arrivals[0]) / (reply.usage["completion_tokens"] - 1)
        for reply in spoken
        if reply.usage["completion_tokens"] > 1
    ]
    details = [reply.usage.get("prompt_tokens_details") or {} for reply in replies]
    return {
        "requests": len(replies),
        "seconds": round(seconds, 3),
        "prompt_tokens": sum(reply.usage.get("prompt_tokens", 0) for reply in replies),
        "cached_tokens": sum(each.get("cached_tokens") or 0 for each in details),
        "tokens": tokens,
        "tokens_per_s": round(tokens / seconds, 1),
        "first_token_ms": _percentiles([reply.arrivals[0] - reply.sent for reply in spoken]),
        "between_tokens_ms": _percentiles(paces),
        "between_chunks_ms": _percentiles([b - a for reply in spoken for a, b in pairwise(reply.arrivals)]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float | None]:
    """Percentiles by nearest rank, so that each figure is one that was really measured."""
    ordered = sorted(seconds)
    return {
        f"p{rank}": round(1000 * ordered[math.ceil(rank * len(ordered) / 100) - 1], 2) if ordered else None
        for rank in PERCENTILES
    }
