"""Servers that the gateway's tests share. Each starts when a test first asks for it."""

import json
from contextlib import ExitStack

import pytest

from tests.support.console import KEY, OTHER_KEY
from tests.support.scripted import ScriptedWorker
from tests.support.servers import Process, Server, eventually
from tests.support.tokenizers import SMOL

KEYS = """
api_key = "sk-default"
admin_key = "sk-admin"
log_format = "json"
allowed_origins = ["https://App.example.com:443/"]
keys = [
    { name = "ann", key = "sk-ann" },
    { name = "bob", key_env = "BOB_KEY", weight = 2 },
    { name = "red", key = "sk-red", cache_group = "team" },
    { name = "blue", key = "sk-blue", cache_group = "team" },
    { name = "narrow", key = "sk-narrow", models = ["gpt-4o"] },
    { name = "stale", key = "sk-stale", models = ["retired"] },
    { name = "few", key = "sk-few", requests_per_minute = 20 },
    { name = "flood", key = "sk-flood", tokens_per_minute = 5000 },
    { name = "sly", key = "sk-sly", tokens_per_minute = 4000 },
    { name = "brief", key = "sk-brief", tokens_per_minute = 1500 },
]
"""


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
    with Server("serve", SMOL, "--devices", "cpu", "--dtype", "float32", *limits, fork_workers=True) as server:
        yield server


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """They start side by side. `scripted` takes 10 ms a token, and `fast` no time."""
    config = tmp_path_factory.mktemp("keys") / "baton.toml"
    config.write_text(KEYS)
    with ExitStack() as stack:
        slow = stack.enter_context(ScriptedWorker(step_seconds=0.01))
        fast = stack.enter_context(Process("tests.gateway.access.named_worker", "fast", "gpt-4o"))
        fast_url = fast.wait_for(r"(http://\S+)\n")[1]
        both = ("--worker", slow.url, "--worker", fast_url)
        keyed = Server("gateway", *both, "--config", config, env={"BOB_KEY": "sk-bob\n"}, wait=False)
        keyless = Server("gateway", "--worker", fast_url, "--client-timeout", 2, "--allowed-hosts", "llm.test")
        stack.enter_context(keyed), stack.enter_context(keyless)
        eventually(lambda: keyed.http.get("/v1/models/scripted", headers={"x-api-key": "sk-ann"}).is_success)
        eventually(lambda: keyed.http.get("/ready").is_success and "fast is on" in keyed.log)
        yield keyed, keyless


@pytest.fixture
def keyed(servers):
    return servers[0]


@pytest.fixture
def keyless(servers):
    return servers[1]


@pytest.fixture(scope="session")
def spare_workers():
    """Two, since one test kills one. Their template is a reasoning model's."""
    with ScriptedWorker(0.003, "qwen3") as first, ScriptedWorker(0.003, "qwen3") as second:
        yield [first, second]


@pytest.fixture(scope="session")
def pair(spare_workers):
    """A gateway with keys, in front of both spare workers."""
    keys = json.dumps([{"name": "other", "key": OTHER_KEY, "models": ["another-model"]}])
    workers = [f"--worker={worker.url}" for worker in spare_workers]
    with Server("gateway", *workers, env={"BATON_API_KEY": KEY, "BATON_KEYS": keys}) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        server.wait_for_workers()
        yield server
