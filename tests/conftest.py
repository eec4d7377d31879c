import gc
import os
import sys
from pathlib import Path

# Tests share their cores with servers, where threads mostly wait for each other. Those about threads ask for more.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # as in a worker

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.gpu_check import REHEARSAL_VARIABLE
from tests.support import servers
from tests.support.forks import Templates

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")

LEAN = Path(__file__).parent / "support" / "lean"
SLOW_FIXTURES = {"simulate", "smol"}  # a test that uses one is marked `slow`
SHARING_SERVERS = "tests/gateway/api/"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Files that share servers go to one process, or each process would start them all."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return SHARING_SERVERS if nodeid.startswith(SHARING_SERVERS) else super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_collection():
    gc.disable()  # while torch and transformers are imported


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    if REHEARSAL_VARIABLE in os.environ:
        items[:] = [item for item in items if not item.get_closest_marker("no_rehearsal")]
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)  # so that no process is left with one at the end
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and REHEARSAL_VARIABLE not in os.environ:
        import torch

        if not torch.accelerator.is_available():
            pytest.skip("needs a GPU")
        if item.get_closest_marker("two_gpus") and torch.accelerator.device_count() < 2:
            pytest.skip("needs two GPUs")


@pytest.fixture(scope="session", autouse=True)
def quick_children(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(LEAN)])))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))  # where `baton serve` keeps usage
        patch.setenv("HF_ASSETS_CACHE", assets := str(tmp_path_factory.mktemp("assets")))  # what describes GGUF files
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", assets)
        patch.setenv("TRANSFORMERS_SCANS", str(tmp_path_factory.mktemp("scans")))
        with Templates(servers.environment()) as templates:
            patch.setattr(servers, "templates", templates if sys.platform == "linux" else None)
            yield


@pytest.fixture(scope="module", autouse=True)
def leaks_fail_their_own_file():
    """Left to the collector, an unclosed socket would fail whichever later test happened to be running."""
    yield
    gc.collect()
    gc.freeze()  # the next collections, of which each model's start makes one, skip what this file imported


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import Postgres  # late, since most runs need no driver

    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/baton.db"
    return request.getfixturevalue("postgres").new_database()
