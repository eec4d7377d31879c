"""Starts a server for the length of a measurement."""

import asyncio
import contextlib
import os
import platform
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from gateway.bench import load
from gateway.bench.workloads import Workload

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATON = [sys.executable, "-m", "gateway"]
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
START_SECONDS = 900
WARM_UP = Workload(clients=2, requests=2, shared_words=0, own_words=40, max_tokens=8)


@dataclass(frozen=True)
class Running:
    url: str
    process: psutil.Process
    api_key: str | None = None

    def target(self, model: str | None = None, **fields: Any) -> load.Target:
        return load.Target(f"{self.url}/v1", model, self.api_key, fields or {"ignore_eos": True})

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in (self.process, *self.process.children(recursive=True)))


@contextlib.contextmanager
def running(command: list[str], ready: str = "/ready") -> Iterator[Running]:
    """Runs `command --port N`, and waits until `ready` answers 200."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, env=os.environ | QUIET)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(url + ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise load.BenchError(f"{command} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.2)
            yield Running(url, psutil.Process(process.pid))
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).status_code == 200
    except httpx.HTTPError:
        return False


def measure(target: load.Target, shape: Workload, seed: int | None = None) -> dict[str, Any]:
    chats = shape.chats(secrets.randbits(32) if seed is None else seed)
    return asyncio.run(load.run(target, chats, shape.clients, shape.max_tokens))


def warm(target: load.Target) -> None:
    measure(target, WARM_UP)


def machine() -> str:
    name = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    return f"{name}, {psutil.cpu_count()} cores"
