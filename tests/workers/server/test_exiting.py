"""A worker whose engine has failed, in the moments before its process ends."""

import subprocess
import sys

import pytest

from tests.support.models import save_tiny
from tests.support.servers import ROOT

WORKER = """
import asyncio, atexit, pathlib, sys
import httpx
from tests.support.engines import request, start_service
from workers.common.settings import ModelSettings
from workers.server.app import WorkerApp

async def ask():
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
        reply = await client.post("/generate", content=request([1], 1, grammar='start: "a"').model_dump_json())
    print(reply.status_code, reply.json()["error"])

app = WorkerApp(ModelSettings(), None)
app.service = start_service(pathlib.Path(sys.argv[1]))
app.service.engine.step = lambda: 1 / 0
atexit.register(lambda: asyncio.run(ask()))  # by then Python has closed every thread pool
app.run_engine()
"""


@pytest.mark.slow
def test_it_sends_a_request_to_another_worker(tmp_path):
    """A gateway passes a 500 on to its client, and tries elsewhere after a 503."""
    save_tiny(tmp_path)
    ended = subprocess.run([sys.executable, "-c", WORKER, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert ended.stdout == "503 This worker is exiting.\n", ended.stderr
    assert ended.returncode == 1 and "ZeroDivisionError" in ended.stderr
