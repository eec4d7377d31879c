"""The native activations, against torch's in float64."""

import pytest
import torch
import torch.nn.functional as F

from workers.model.backends.cpu.activation import NativeActivation


@pytest.mark.parametrize("gelu", [False, True])
def test_an_activation_is_torchs_wherever_an_element_stands(gelu):
    x = torch.cat([torch.linspace(-12, 12, 20_001), torch.tensor([-1e15, -200, 200, 1e15])])
    expected, activation = (
        F.gelu(x.double(), approximate="tanh") if gelu else F.silu(x.double()),
        NativeActivation(gelu),
    )
    torch.testing.assert_close(activation(x).double(), expected, atol=1e-7, rtol=1e-6)
    assert torch.equal(torch.cat([activation(part) for part in x.split(37)]), activation(x))
