"""Takes Triton's launches through its own specialisation and compiler, for GPUs that aren't here."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget


class Launch(NamedTuple):
    grid: tuple[int, ...]
    kernel: Any  # Triton's CompiledKernel

    @property
    def resources(self):
        """Its registers, and the bytes that it spills to the stack, as `cuobjdump` reports them."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
        return int(registers), int(stack)


@contextmanager
def compiling(arch):
    """Yields a list of the launches in the block, which are compiled and not run."""
    launches, functions, run = [], set(), triton.JITFunction.run

    def record(function, *arguments, grid, warmup, **options):
        functions.add(function)
        launches.append(Launch(grid, run(function, *arguments, grid=grid, warmup=True, **options)))

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",  # the key of Triton's kernel cache, so no real GPU's
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    with patch.object(triton.runtime.driver, "_active", driver), patch.object(triton.JITFunction, "run", record):
        yield launches
    for function in functions:
        function.device_caches.clear()
