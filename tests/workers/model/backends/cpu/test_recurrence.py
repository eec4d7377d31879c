"""The native and the plain recurrent kernels, against transformers' functions."""

import pytest
import torch

from tests.support import recurrence_cases as cases
from workers.engine.step import Span
from workers.model.backends.cpu.recurrence import NativeRecurrence
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain.recurrence import CHUNK, PLAIN, Scan

KERNELS = pytest.mark.parametrize("kernel", [PLAIN, NativeRecurrence()], ids=["plain", "native"])
CPU = torch.device("cpu")


@KERNELS
@pytest.mark.parametrize(("channels", "width", "silu"), [(16, 2, True), (272, 3, False), (512, 4, True), (32, 7, True)])
def test_a_convolution(every_target, kernel, channels, width, silu):
    cases.check(cases.convolve(kernel, channels, width, silu))


@KERNELS
@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize(("keys", "values"), [(16, 48), (128, 128)])
def test_a_scan(every_target, kernel, keys, values, delta):
    cases.check(cases.scan(kernel, keys, values, delta, length=CHUNK + 9))


def test_a_scan_gives_the_same_bits_however_it_is_cut_and_on_any_threads():
    inputs = [torch.randn(40, 2, 32), torch.randn(40, 2, 32), torch.randn(40, 4, 64), *torch.rand(2, 40, 4)]
    inputs[3].neg_()

    def run(*stops):
        states, results = torch.zeros(2, 4, 32, 64), []
        for start, stop in zip((0, *stops), stops, strict=False):
            layout = BatchLayout.build([Span(start, stop, [1, 2, 3])], 16, CPU, has_states=True)
            results.append(NativeRecurrence().scan(Scan(*(x[start:stop] for x in inputs), True), states, layout))
        return torch.cat(results)

    whole = run(40)
    torch.set_num_threads(3)
    assert torch.equal(run(1, 2, 19, 40), whole)


def test_a_slot_outside_the_pool_is_refused():
    layout = BatchLayout.build([Span(0, 1, [1], saves=[(1, 2)])], 16, CPU, has_states=True)
    with pytest.raises(ValueError, match="slots do not fit"):
        NativeRecurrence().convolve(torch.ones(1, 16), torch.ones(16, 2), None, False, torch.zeros(2, 1, 1, 16), layout)
