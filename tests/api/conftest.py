import json

import pytest

from tests.support.scripted import ScriptedWorker
from tests.support.servers import Server
from tests.support.tokenizers import SMOL


@pytest.fixture(scope="session")
def scripted():
    with ScriptedWorker(step_seconds=0.012) as worker, Server("gateway", "--worker", worker.url) as server:
        yield server


@pytest.fixture(scope="session")
def quick():
    """As `scripted`, but its steps take no time, and it has two keys. Its clients send Ann's."""
    keys = json.dumps([{"name": name, "key": f"{name}-secret"} for name in ("ann", "bob")])
    with ScriptedWorker() as worker, Server("gateway", "--worker", worker.url, env={"BATON_KEYS": keys}) as server:
        server.http.headers["authorization"] = "Bearer ann-secret"
        server.client.api_key = "ann-secret"
        yield server


@pytest.fixture(scope="session")
def qwen():
    """Scripted, with a template that has tools and reasoning."""
    with ScriptedWorker(0.002, "qwen3") as worker, Server("gateway", "--worker", worker.url) as server:
        yield server


@pytest.fixture(scope="session")
def smol():
    """The real model, with small chunks and a small cache so that tests reach both limits quickly."""
    limits = ("--max-context", 384, "--kv-memory", "18MiB", "--step-tokens", 64)
    with Server("serve", SMOL, "--devices", "cpu", "--dtype", "float32", *limits) as server:
        yield server
