import platform
import shlex
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from tests.support.programs import missing

TARGETS = {"native": "-march=native"}
if platform.machine() == "x86_64":
    TARGETS["portable"] = "-march=x86-64"
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        TARGETS["avx2"] = "-march=haswell"

NEON = shlex.quote(str(Path(__file__).parents[4] / "support/neon"))
OTHER_DOTS = {"avx-vnni": "-march=haswell -mavxvnni", "neon": f"-march=x86-64 -D__ARM_FEATURE_DOTPROD -I{NEON}"}


@pytest.fixture(params=TARGETS)
def every_target(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Runs a test on each build of the kernels that this CPU can execute."""
    monkeypatch.setenv("BATON_NATIVE_FLAGS", TARGETS[request.param])


@pytest.fixture(params=[*TARGETS, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_DOTS)])
def every_dot_product(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Also on the builds that differ only in their integer products."""
    if request.param in OTHER_DOTS and (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("needs Linux on x86")
    if request.param == "avx-vnni" and "avx_vnni" not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip("needs a CPU with AVX-VNNI")
    if request.param == "neon" and not Path("/usr/include/simde").exists():
        missing("needs SIMDe, as in .ci/run")
    monkeypatch.setenv("BATON_NATIVE_FLAGS", (TARGETS | OTHER_DOTS)[request.param])


@pytest.fixture(autouse=True)
def seeded_on_one_thread() -> Iterator[None]:
    """Threads that wait for each other are slow on a busy machine, so only the tests about them use several."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
