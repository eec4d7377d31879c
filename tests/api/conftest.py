import pytest

from tests.support.scripted import ScriptedWorker
from tests.support.servers import Server
from tests.support.tokenizers import SMOL


@pytest.fixture(scope="session")
def scripted():
    with ScriptedWorker(step_seconds=0.012) as worker, Server("gateway", "--worker", worker.url) as server:
        yield server


@pytest.fixture(scope="session")
def smol():
    """The real model, with small chunks and a small cache so that tests reach both limits quickly."""
    limits = ("--max-context", 384, "--kv-memory", "18MiB", "--step-tokens", 64)
    with Server("serve", SMOL, "--devices", "cpu", "--dtype", "float32", *limits) as server:
        yield server
