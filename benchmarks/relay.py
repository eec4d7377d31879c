"""The gateway alone, against a scripted worker, beside a bare relay and LiteLLM's proxy if `litellm` is installed."""

import contextlib
import dataclasses
import json
import secrets
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import httpx
from transformers import AutoTokenizer

from benchmarks.servers import BATON, SMOL, Running, machine, measure, running, warm
from gateway.bench.workloads import WORKLOADS
from tests.support.scripted import ScriptedWorker

RELAY = WORKLOADS["relay"]
PEERS = [sys.executable, "-m", "benchmarks.relay_peers"]


def saturate(name: str, server: Running, requests: int) -> None:
    warm(server.target("scripted"))
    before = server.cpu_seconds()
    result = measure(server.target("scripted"), dataclasses.replace(RELAY, requests=requests))
    per_token = 1e6 * (server.cpu_seconds() - before) / result["tokens"]
    print(f"{name}: {result['tokens_per_s']:,.0f} tokens/s, {per_token:.1f} µs of CPU a token", flush=True)


def added_latency(gateway: Running, worker_url: str) -> None:
    """To the first token through the gateway, and straight from the worker, turn about, for prompts of `relay`."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)

    def first(client: httpx.Client, url: str, body: dict[str, object], marker: bytes) -> float:
        content, began = json.dumps(body), time.perf_counter()
        with client.stream("POST", url, content=content) as response:
            return min(time.perf_counter() for data in response.iter_raw() if marker in data) - began

    through, direct = [], []
    with httpx.Client(trust_env=False) as client:
        for chat, other in zip(RELAY.chats(1)[:300], RELAY.chats(2), strict=False):
            body = {"messages": chat, "max_tokens": 1, "stream": True}
            through.append(first(client, f"{gateway.url}/v1/chat/completions", body, b'"length"'))
            prompt = tokenizer.apply_chat_template(other, add_generation_prompt=True, return_dict=False)
            direct.append(first(client, f"{worker_url}/generate", {"prompt": prompt, "max_tokens": 1}, b'"length"'))
    print(f"Baton adds {1000 * (statistics.median(through) - statistics.median(direct)):.2f} ms to the first token")


@click.command(help=__doc__)
@click.option("--step", default=0.001, help="The worker's seconds a step. The default saturates every relay.")
def main(step: float) -> None:
    print(machine())
    with (
        ScriptedWorker(step, tokenizer=SMOL) as worker,
        running([*BATON, "gateway", "--worker", worker.url]) as gateway,
    ):
        saturate("Baton", gateway, RELAY.requests)
        added_latency(gateway, worker.url)
        print(f"Baton's gateway holds {gateway.process.memory_info().rss / 1e6:.0f} MB")
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(running([*PEERS, "upstream", str(step)]))
        with running([*PEERS, "bare", upstream.url]) as bare:
            saturate("bare relay", bare, RELAY.requests // 2)
        if shutil.which("litellm"):
            route = {"model": "openai/scripted", "api_base": f"{upstream.url}/v1", "api_key": "none"}
            config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "litellm.yaml")
            models = [{"model_name": "scripted", "litellm_params": route}]
            key = f"sk-{secrets.token_hex(32)}"
            settings = {"litellm_settings": {"telemetry": False}, "general_settings": {"master_key": key}}
            config.write_text(json.dumps({"model_list": models, **settings}))
            with running(["litellm", "--config", str(config), "--host", "127.0.0.1"], "/health/liveliness") as proxy:
                saturate("LiteLLM", dataclasses.replace(proxy, api_key=key), RELAY.requests // 4)


if __name__ == "__main__":
    main()
