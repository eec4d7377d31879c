import pytest

from tests.support.scripted import ScriptedWorker


@pytest.fixture(scope="module")
def worker():
    with ScriptedWorker(0.002) as worker:
        yield worker
