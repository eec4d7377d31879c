import platform
from collections.abc import Iterator

import pytest
import torch

TARGETS = {"native": "-march=native"}
if platform.machine() == "x86_64":
    TARGETS["portable"] = "-march=x86-64"
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        TARGETS["avx2"] = "-march=haswell"


@pytest.fixture(params=TARGETS)
def every_target(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Runs a test on each build of the kernels that this CPU can execute."""
    monkeypatch.setenv("BATON_NATIVE_FLAGS", TARGETS[request.param])


@pytest.fixture(autouse=True)
def seeded_on_one_thread() -> Iterator[None]:
    """Threads that wait for each other are slow on a busy machine, so only the tests about them use several."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
