"""The Triton back end: run in Triton's interpreter, compiled for GPUs that aren't here, and run on one that is."""

import json
import mmap
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

from tests.model.attention_cases import CASES, TOLERANCE, Case, Step
from workers.model.attention import plain, triton_kernels
from workers.model.attention.layout import Layout, Span
from workers.model.attention.triton import SHORT_RUN, attend, supports

LAYOUT_TENSORS = ("positions", "slots", "query_starts", "lengths", "page_table")
SHARED_MEMORY = 99 * 1024  # a program's limit on sm_86 and sm_89; sm_80 allows 163 KiB and sm_90 227
WARM_UP = ((0, SHORT_RUN + 1),)


def check_case(case: Case, dtype: torch.dtype, device: str) -> None:
    step, reference = Step(case, dtype, device), Step(case, dtype)
    step.assert_close(step.run(attend), reference.run(plain.attend))
    torch.testing.assert_close(step.cache.cpu(), reference.cache, atol=0, rtol=0, equal_nan=True)


def check_replay(dtype: torch.dtype, device: str) -> None:
    """Capture a step of nothing but padding rows, then replay it with real sequences in all rows but the last two."""
    case = Case(((300, 301), (40, 41), (0, 1), (0, 1)), kv_heads=1, window=200, sinks=True)
    step = Step(case, dtype, device)
    for tensors in (step.keys, step.values):
        tensors[3] = tensors[2]  # padding rows share a slot, so whichever writes last must not matter
    spare = step.spans[3] = step.spans[2]
    real = step.layout()
    layout = Layout.build([Span(0, 1, list(spare.pages) * real.page_table.shape[1])] * 4, case.page_size, step.device)
    call = partial(attend, *step.inputs(), step.cache, layout, step.options)
    result = call()
    if device != "cpu":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()

    for name in LAYOUT_TENSORS:
        getattr(layout, name).copy_(getattr(real, name))
    step.fill()
    if device == "cpu":
        result = call()
    else:
        graph.replay()
    step.assert_close(result, step.run(plain.attend))


def check_huge_cache(dtype: torch.dtype, device: str) -> None:
    """A sequence on pages that lie over 2**31 elements into their own head."""
    case = Case(((20, 40), (70, 71)), kv_heads=1)
    step, reference = Step(case, dtype, device), Step(case, dtype)
    skipped = 2**31 // (case.page_size * case.size)
    shape = torch.Size((2, 1, skipped + step.cache.shape[2], case.page_size, case.size))
    need = shape.numel() * dtype.itemsize
    if device == "cpu":  # only the pages that are touched take memory
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
        step.cache = torch.frombuffer(mmap.mmap(-1, need, mmap.MAP_PRIVATE | no_reserve), dtype=dtype).view(shape)
    else:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < 1.1 * need:
            pytest.skip("the GPU has too little free memory")
        step.cache = step.cache.new_zeros(shape)
    step.spans = [Span(start, stop, [skipped + page for page in pages]) for start, stop, pages in step.spans]
    step.assert_close(step.run(attend), reference.run(plain.attend))


CHECKS: dict[str, Callable[[torch.dtype, str], None]] = {
    **{name: partial(check_case, case) for name, case in CASES.items()},
    "replay": check_replay,
    "huge cache": check_huge_cache,
}
INTERPRETED = (torch.float32, torch.float16)  # the interpreter's bfloat16 products are silently wrong


def test_supports() -> None:
    assert supports(80, torch.bfloat16)
    assert supports(256, torch.float32)
    assert not supports(257, torch.float16)
    assert not supports(64, torch.float64)


# Compiled without a GPU


class Launch(NamedTuple):
    grid: tuple[int, ...]
    kernel: Any  # Triton's CompiledKernel


Compile = Callable[..., list[Launch]]


@pytest.fixture
def compiled(monkeypatch: pytest.MonkeyPatch) -> Iterator[Compile]:
    """Takes a step through Triton's own specialisation and compiler, and stops short of launching."""
    launches: list[Launch] = []
    run = triton.JITFunction.run

    def record(self: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        launches.append(Launch(grid, run(self, *args, grid=grid, warmup=True, **kwargs)))

    def compile_step(step: Step, arch: int = 80, layout: Layout | None = None) -> list[Launch]:
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{arch}",  # the key of Triton's kernel cache, so no real GPU's
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        launches.clear()
        step.run(attend, layout)
        return launches.copy()

    monkeypatch.setattr(triton.JITFunction, "run", record)
    yield compile_step
    for kernel in (triton_kernels.store, triton_kernels.attention, triton_kernels.merge):
        kernel.device_caches.clear()


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "case"),  # the largest head of each set of tiles
    [
        (torch.float16, Case(WARM_UP, heads=6, size=64, sinks=True)),
        (torch.bfloat16, Case(WARM_UP, size=128)),
        (torch.bfloat16, Case(WARM_UP, size=256, softcap=50.0)),
        (torch.float32, Case(WARM_UP, size=128)),
        (torch.float32, Case(WARM_UP, size=256, softcap=50.0, sinks=True)),
    ],
    ids=lambda value: str(getattr(value, "size", value)),
)
def test_compiles_within_shared_memory(compiled: Compile, dtype: torch.dtype, case: Case, arch: int) -> None:
    kernels = [launch.kernel for launch in compiled(Step(case, dtype), arch)]
    assert [kernel.name for kernel in kernels] == ["store", "attention", "merge", "attention"]
    for kernel in kernels:
        assert f".target sm_{arch}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY
        # Float32 on tensor cores would be TF32, and 16 bits off them would be slow.
        on_tensor_cores = re.search(r"mma\.sync|wgmma\.", kernel.asm["ptx"]) is not None
        assert on_tensor_cores == (kernel.name == "attention" and dtype != torch.float32)


def test_nothing_compiles_after_one_warm_up_step(compiled: Compile) -> None:
    layer = Case(WARM_UP, heads=6, size=64, sinks=True)
    warm = {launch.kernel.hash for launch in compiled(Step(layer, torch.float16))}
    batches = [case.runs for case in CASES.values()] + [((0, 1),) * 16, ((0, 256),)]
    for index, runs in enumerate(batches):
        window, scale = (None, 1, 16, 33, 2**40)[index % 5], (None, 1, 0.3)[index % 3]
        step = Step(replace(layer, runs=runs, window=window, scale=scale, strided=index % 2 == 0), torch.float16)
        layout = step.layout()
        for variant in (layout, _changed(layout, _misaligned)):
            assert {launch.kernel.hash for launch in compiled(step, layout=variant)} <= warm


def _changed(layout: Layout, change: Callable[[torch.Tensor], Any]) -> Layout:
    return replace(layout, **{name: change(getattr(layout, name)) for name in LAYOUT_TENSORS})


def _misaligned(tensor: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(tensor, (1, 0))[..., 1:]


def test_launches_depend_only_on_shapes(compiled: Compile) -> None:
    step = Step(Case(((900, 901), (3, 4)), size=128), torch.bfloat16)
    blank = replace(_changed(step.layout(), torch.zeros_like), spans=[])
    assert compiled(step, layout=blank) == compiled(step)


def test_only_a_small_batch_is_split(compiled: Compile) -> None:
    def grids(sequences: int) -> list[tuple[int, ...]]:
        return [launch.grid for launch in compiled(Step(Case(((99, 100),) * sequences, size=128), torch.bfloat16))]

    assert grids(1) == [(1,), (1, 2, 8), (1, 1, 4)]
    assert grids(8) == [(8,), (8, 2, 1)]


# Interpreted


@pytest.fixture(scope="module", autouse=True)
def interpreter() -> Iterator["subprocess.Popen[bytes]"]:
    """Triton reads TRITON_INTERPRET on import, hence a process. It starts first, to run while the rest compile."""
    environment = {**os.environ, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.model.test_triton_attention"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, stdout=subprocess.PIPE) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module")
def failures(interpreter: "subprocess.Popen[bytes]") -> Any:
    report, _ = interpreter.communicate()
    assert interpreter.returncode == 0
    return json.loads(report)


@pytest.mark.parametrize("dtype", INTERPRETED, ids=str)
@pytest.mark.parametrize("name", CHECKS)
def test_in_the_interpreter(failures: Any, name: str, dtype: torch.dtype) -> None:
    if failure := failures[name][str(dtype)]:
        pytest.fail(failure, pytrace=False)


def _failure(name: str, dtype: torch.dtype) -> str | None:
    try:
        CHECKS[name](dtype, "cpu")
    except Exception:
        return traceback.format_exc()
    return None


# On a GPU

GPUS = sum(torch.cuda.get_device_capability(index) >= (8, 0) for index in range(torch.cuda.device_count()))


@pytest.mark.gpu
@pytest.mark.skipif(GPUS < 1, reason="needs a GPU")
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", CHECKS)
def test_on_a_gpu(name: str, dtype: torch.dtype) -> None:
    CHECKS[name](dtype, "cuda:0")


@pytest.mark.gpu
@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_on_a_gpu_that_is_not_current() -> None:
    with torch.cuda.device(0):
        CHECKS["mixed"](torch.bfloat16, "cuda:1")
        assert torch.cuda.current_device() == 0


if __name__ == "__main__":
    json.dump({name: {str(dtype): _failure(name, dtype) for dtype in INTERPRETED} for name in CHECKS}, sys.stdout)
