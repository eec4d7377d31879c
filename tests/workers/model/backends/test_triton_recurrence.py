"""The recurrent kernels through Triton's compiler. test_cuda_kernels.py holds what they compute."""

import pytest
import torch

pytest.importorskip("triton")

import triton

from tests.support.compiling import compiling
from workers.engine.step import Span
from workers.model.backends.cuda.recurrence import TritonRecurrence
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain.recurrence import Scan


@pytest.mark.slow
@pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter compiles nothing")
def test_no_count_of_sequences_compiles_another_kernel():
    kernel = TritonRecurrence()
    with compiling(80) as launches:
        for count in range(1, 6):  # which moves the layout's tensors, since they are uploaded as one
            layout = BatchLayout.build([Span(0, 2, [1])] * count, 16, torch.device("cpu"), has_states=True)
            x, rates = torch.zeros(2 * count, 1, 16), torch.zeros(2 * count, 1)
            kernel.convolve(x[:, 0], torch.zeros(16, 4), None, True, torch.zeros(6, 1, 3, 16), layout)
            kernel.scan(Scan(x, x, x, rates, rates, delta=True), torch.zeros(6, 1, 16, 16), layout)
    assert len({launch.kernel.hash for launch in launches}) == 2
