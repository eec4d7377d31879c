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
from typing import Any

import pytest
import torch

pytest.importorskip("triton")

import triton

from tests.gpu.machine import DEVICE, REHEARSAL
from tests.support.attention_cases import CASES, TOLERANCE, Case, Step
from tests.support.compiling import Launch, compiling
from tests.support.interpreter import mend_interpreter
from workers.engine.step import Span
from workers.model.backends.cuda import graphs
from workers.model.backends.cuda.attention import SHORT_RUN, _split, attend, supports
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain import attention as plain

LAYOUT_TENSORS = ("positions", "slots", "query_starts", "lengths", "page_table")
SHARED_MEMORY = 99 * 1024  # a program's limit on sm_86 and sm_89; sm_80 allows 163 KiB and sm_90 227
WARM_UP = ((0, SHORT_RUN + 1),)

if triton.knobs.runtime.interpret:
    mend_interpreter()


def check_case(case: Case, dtype: torch.dtype, device: str) -> None:
    step, reference = Step(case, dtype, device), Step(case, dtype)
    step.assert_close(step.run(attend), reference.run(plain.attend))
    torch.testing.assert_close(step.cache.cpu(), reference.cache, atol=0, rtol=0, equal_nan=True)


def check_replay(dtype: torch.dtype, device: str) -> None:
    """Capture a step of nothing but padding, then replay it with fewer tokens and sequences than it has room for."""
    step = Step(Case(((300, 301), (40, 43), (0, 20)), kv_heads=1, window=200, sinks=True), dtype, device)
    bucket = graphs.Bucket(mixed=True, tokens=32, sequences=5)
    buffers = graphs._blank_layout(bucket, 320, step.device)
    inputs = [torch.nn.functional.pad(each, (0, 0, 0, 0, 0, 32 - len(each))) for each in step.inputs()]

    def call() -> torch.Tensor:
        return attend(*inputs, step.cache, graphs._cut(buffers, bucket), step.options)

    result = call()
    if device != "cpu":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()

    graphs._fill(buffers, BatchLayout.build(step.spans, 16, step.device, rows=[0]), bucket)
    step.fill()
    if device == "cpu":
        result = call()
    else:
        graph.replay()
    step.assert_close(result[:24], step.run(plain.attend))
    assert not result[24:].any()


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
    step.spans = [Span(span.start, span.stop, [skipped + page for page in span.pages]) for span in step.spans]
    step.assert_close(step.run(attend), reference.run(plain.attend))


CHECKS: dict[str, Callable[[torch.dtype, str], None]] = {
    **{name: partial(check_case, case) for name, case in CASES.items()},
    "replay": check_replay,
    "huge cache": check_huge_cache,
}
INTERPRETED = (torch.float32, torch.float16)  # the interpreter's bfloat16 products are silently wrong


def test_supports() -> None:
    assert supports(80, torch.bfloat16)
    assert supports(512, torch.float32)
    assert not supports(513, torch.float16)
    assert not supports(64, torch.float64)


# Compiled without a GPU


def compiled(step: Step, arch: int = 80, layout: BatchLayout | None = None) -> list[Launch]:
    with compiling(arch) as launches:
        step.run(attend, layout)
    return launches


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "case"),  # the largest head of each set of tiles
    [
        (torch.float16, Case(WARM_UP, heads=6, size=64, sinks=True)),
        (torch.bfloat16, Case(WARM_UP, size=128)),
        (torch.bfloat16, Case(WARM_UP, size=256, softcap=50.0)),
        (torch.bfloat16, Case(WARM_UP, size=512)),
        (torch.bfloat16, Case(WARM_UP, heads=20, kv_heads=1, size=576, rank=512)),
        (torch.bfloat16, Case(WARM_UP, size=128, int8=True)),
        (torch.float32, Case(WARM_UP, size=128)),
        (torch.float32, Case(WARM_UP, size=256, softcap=50.0, sinks=True)),
    ],
    ids=lambda value: str(getattr(value, "size", value)),
)
def test_compiles_within_shared_memory(dtype: torch.dtype, case: Case, arch: int) -> None:
    launches = compiled(Step(case, dtype), arch)
    assert [launch.resources[1] for launch in launches] == [0] * len(launches), "registers spill"
    kernels = [launch.kernel for launch in launches]
    assert [kernel.name for kernel in kernels] == [
        "store_latent" if case.rank else "store",
        "attention",
        "attention",
        "merge",
        "attention",
    ]
    for kernel in kernels:
        assert f".target sm_{arch}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY
        # Float32 on tensor cores would be TF32, and 16 bits off them would be slow.
        on_tensor_cores = re.search(r"mma\.sync|wgmma\.", kernel.asm["ptx"]) is not None
        assert on_tensor_cores == (kernel.name == "attention" and dtype != torch.float32)


@pytest.mark.slow
def test_nothing_compiles_after_one_warm_up_step() -> None:
    layer = Case(WARM_UP, heads=6, size=64, sinks=True)
    warm = {launch.kernel.hash for launch in compiled(Step(layer, torch.float16))}
    batches = [case.runs for case in CASES.values()] + [((0, 1),) * 16, ((0, 256),)]
    for index, runs in enumerate(batches):
        window, scale = (None, 1, 16, 33, 2**40)[index % 5], (None, 1, 0.3)[index % 3]
        step = Step(replace(layer, runs=runs, window=window, scale=scale, strided=index % 2 == 0), torch.float16)
        layout = step.layout()
        for variant in (layout, _changed(layout, _misaligned)):
            assert {launch.kernel.hash for launch in compiled(step, layout=variant)} <= warm


def _changed(layout: BatchLayout, change: Callable[[torch.Tensor], Any]) -> BatchLayout:
    return replace(layout, **{name: change(getattr(layout, name)) for name in LAYOUT_TENSORS}, memo={})


def _misaligned(tensor: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(tensor, (1, 0))[..., 1:]


@pytest.mark.slow
def test_launches_depend_only_on_shapes() -> None:
    step = Step(Case(((900, 901), (3, 4)), size=128), torch.bfloat16)
    blank = replace(_changed(step.layout(), torch.zeros_like), spans=[])
    first, second = ([(each.grid, each.kernel.hash) for each in compiled(step, layout=one)] for one in (blank, None))
    assert first == second


@pytest.mark.parametrize(
    ("lengths", "window", "expected"),
    [
        ([32000] + [500] * 255, None, [26] + [1] * 255),
        ([1024] * 256, None, [1] * 256),
        ([20000] * 8, None, [16] * 8),
        ([32000], None, [64]),
        ([32000, 100], 512, [8, 1]),
    ],
)
def test_each_sequence_is_split_by_its_share_of_the_keys(lengths, window, expected) -> None:
    """With an H100's 132 programs for each of 8 KV heads."""
    spans = [Span(length - 1, length, [1] * -(-length // 16)) for length in lengths]
    splits = _split(BatchLayout.build(spans, 16, torch.device("cpu")), window or 2**30, 132)
    assert splits.item_starts.diff().tolist() == expected
    assert splits.owners.bincount(minlength=len(spans))[: len(spans)].tolist() == expected
    assert {index for index, count in enumerate(expected) if count > 1} <= set(splits.longest.tolist())


# Interpreted


@pytest.fixture(scope="module", autouse=True)
def interpreter(request: pytest.FixtureRequest) -> Iterator["subprocess.Popen[bytes] | None"]:
    """Triton reads TRITON_INTERPRET on import, hence a process. It starts first, to run while the rest compile."""
    if not any("failures" in item.fixturenames for item in request.session.items if item.path == request.path):
        yield None
        return
    environment = {**os.environ, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.workers.model.backends.test_triton_attention"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[4], env=environment, stdout=subprocess.PIPE) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module")
def failures(interpreter: "subprocess.Popen[bytes]") -> Any:
    report, _ = interpreter.communicate()
    assert interpreter.returncode == 0
    return json.loads(report)


@pytest.mark.slow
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
@pytest.mark.skipif(GPUS < 1 and not REHEARSAL, reason="needs a CUDA device from sm_80 on")
@pytest.mark.parametrize(
    "dtype",
    [pytest.param(each, marks=() if each in INTERPRETED else pytest.mark.no_rehearsal) for each in TOLERANCE],
    ids=str,
)
@pytest.mark.parametrize(
    "name",  # the huge caches take turns, since a card may hold only one
    [pytest.param(name, marks=pytest.mark.xdist_group("huge") if name == "huge cache" else ()) for name in CHECKS],
)
def test_on_a_gpu(name: str, dtype: torch.dtype) -> None:
    CHECKS[name](dtype, DEVICE)


@pytest.mark.gpu
@pytest.mark.two_gpus
@pytest.mark.no_rehearsal
@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_on_a_gpu_that_is_not_current() -> None:
    with torch.cuda.device(0):
        CHECKS["mixed"](torch.bfloat16, "cuda:1")
        assert torch.cuda.current_device() == 0


if __name__ == "__main__":
    json.dump({name: {str(dtype): _failure(name, dtype) for dtype in INTERPRETED} for name in CHECKS}, sys.stdout)
