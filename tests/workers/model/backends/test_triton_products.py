"""Products with quantised weights: in plain torch, in Triton's interpreter, and through its compiler."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.quantized import SCHEMES, random_weight
from tests.support.simulated_gpu import machine
from workers.checkpoint.quantized import Scheme
from workers.model.quantized import QuantizedLinear

pytest.importorskip("triton")

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
FP8 = Scheme(8, 128, True, "e4m3")


def multiply(weight, bias, x, capability):
    from workers.model.backends.cuda import products

    machine.reset(capability=capability)
    layer = QuantizedLinear(weight, bias.to(GPU), GPU)
    result = products.product(layer.stack, x.to(GPU), layer.bias).cpu()
    assert machine.faults == []
    return result, dict(machine.launches)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_scheme_matches_its_values(simulate, scheme):
    torch.manual_seed(0)
    for rows, ordered, capability in [(3, False, (8, 0)), (35, True, (9, 0))]:
        (weight, values), bias, x = (
            random_weight(scheme, 37, 168, ordered=ordered),
            torch.randn(37),
            torch.randn(1, rows, 168),
        )
        expected = (x.double() @ values.T + bias).float()
        assert_close(QuantizedLinear(weight, bias, CPU)(x), expected)
        assert_close(simulate(multiply, weight, bias, x, capability)[0], expected)


@pytest.mark.parametrize(
    ("capability", "rows", "rounds"), [((8, 9), 40, True), ((8, 9), 4, False), ((8, 6), 40, False)]
)
def test_many_rows_are_multiplied_in_fp8_from_sm_89_on(simulate, capability, rows, rounds):
    torch.manual_seed(0)
    weight, values = random_weight(FP8, 20, 300, torch.float16)
    # Numbers that FP8 can hold, times a power of two for each group, so that rounding them changes nothing.
    x = torch.randn(rows, 300).to(torch.float8_e4m3fn).float()
    x[:, ::128] = 448
    x *= 2.0 ** torch.randint(-6, 0, (rows, 3)).repeat_interleave(128, 1)[:, :300]
    result, launches = simulate(multiply, weight, torch.zeros(20).half(), x.half(), capability)
    assert_close(result.double(), x.double() @ values.T, atol=0.02, rtol=0.002)
    assert ("triton round_to_fp8" in launches) == rounds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "arch", "instruction"),
    [
        (FP8, 89, "e4m3.e4m3"),
        (FP8, 80, "bf16.bf16"),
        (Scheme(5, 32, False), 90, "bf16.bf16"),
        (Scheme(4, 32, True, "e2m1"), 80, "bf16.bf16"),
    ],
    ids=str,
)
def test_it_compiles_to_tensor_cores_with_no_spills(monkeypatch, scheme, arch, instruction):
    from tests.support.compiling import compiling
    from workers.model.backends.cuda import products

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(arch, 10))
    layer = QuantizedLinear(random_weight(scheme, 64, 1024, torch.bfloat16)[0], None, CPU)
    with compiling(arch) as launches:
        products.product(layer.stack, torch.zeros(64, 1024, dtype=torch.bfloat16), None)
    assert instruction in launches[-1].kernel.asm["ptx"]
    assert [launch.resources[1] for launch in launches] == [0] * len(launches)
