import gc
import os

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # as in a worker; the tests share their cores with servers

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


# Files with few tests and long waits go first, so that no process is left with one of them at the end.
SLOWEST = ("test_chaos", "test_triton_attention", "test_running", "test_lifecycle", "test_reload", "test_served")


def pytest_collection():
    gc.disable()  # while torch and transformers are imported


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOWEST)
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.accelerator.is_available():
            pytest.skip("needs a GPU")
