"""LoRA's C kernels against the definition, in each build and at sizes that fit no vector."""

import pytest
import torch

from workers.engine.step import Span
from workers.model.backends.cpu.lora import NativeLowRankProducts
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain.lora import LowRank, Target

CPU = torch.device("cpu")


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("inputs", "outputs", "threads"), [(7, 1, 1), (130, 203, 1), (64, 128, 3)])
def test_each_row_gets_its_own_adapters_update(dtype, inputs, outputs, threads):
    torch.set_num_threads(threads)
    target, products = Target(1, inputs, outputs, CPU, dtype, False), NativeLowRankProducts(CPU, 2)
    ranks = {1: 1, 2: 16, 3: 37}
    updates = {
        number: LowRank(torch.randn(rank, inputs).to(dtype), torch.randn(outputs, rank).to(dtype), 0.3 * number)
        for number, rank in ranks.items()
    }
    held = [products.place(number, {target: update}) for number, update in updates.items()]
    held.append(products.place(4, {target._replace(number=0): updates[1]}))  # it leaves this layer alone
    runs = [(2, 1), (0, 3), (3, 21), (4, 2), (1, 4), (2, 1), (3, 2)]
    layout = BatchLayout.build([Span(0, count, [1, 2], adapter=number) for number, count in runs], 16, CPU)
    x, before = torch.randn(34, inputs), torch.randn(34, outputs)
    products.add([target], x, out := before.clone(), layout)
    for row, number in enumerate(number for number, count in runs for _ in range(count)):
        if number in updates:
            a, b, scale = updates[number]
            expected = before[row] + scale * (b.double() @ a.double() @ x[row].double())
            torch.testing.assert_close(out[row].double(), expected, atol=2e-4, rtol=1e-4)
        else:
            assert torch.equal(out[row], before[row])
