"""Packed experts inside a model's own forward pass, against transformers' loop over them."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import TINY, with_rounded_weights
from workers.checkpoint.quantized import INT4, INT8, round_to
from workers.model import experts
from workers.model.backends.cpu.stacks import PackedStack, pack_stacks
from workers.model.quantized import QuantizedStack

KINDS = {
    "gated": ("mixtral", {"intermediate_size": 128}),
    "transposed, with biases and a gate of its own": ("gpt_oss", {"num_local_experts": 8, "head_dim": 16}),
    "with no gate": ("nemotron_h", {"layers_block_type": ["moe", "attention"], "moe_intermediate_size": 32}),
}


def make(kind):
    model_type, config = KINDS[kind]
    config = AutoConfig.for_model(model_type, **TINY | config)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").requires_grad_(False)
    module = next(iter(experts.find(model).values()))
    for parameter in module.parameters():
        parameter.normal_(0, 0.15)
    return module


def routed(tokens):
    chosen = (torch.rand(tokens, 8) + torch.tensor([0, 0.6, -9, 0, 0, 0, 0, -9])).topk(3).indices  # busy and idle ones
    return torch.randn(tokens, 64), chosen, torch.rand(tokens, 3)


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("scheme", [None, INT8, INT4], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_transformers_loop(kind, scheme):
    module, inputs = make(kind), routed(200)
    expected = (with_rounded_weights(module, scheme) if scheme else module)(*inputs)
    if scheme:
        experts.replace_stacks(module, lambda stack: QuantizedStack.rounded(stack, scheme, stack.device))
        assert_close(module(*inputs), expected, atol=5e-5, rtol=1e-5)
    pack_stacks(module)
    assert isinstance(module.down_proj, PackedStack)
    assert_close(module(*inputs), expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_neither_batching_nor_threads_change_a_bit(kind):
    module, inputs = make(kind), routed(211)
    pack_stacks(module)
    one_by_one = torch.cat([module(*(each[at : at + 1] for each in inputs)) for at in range(211)])
    torch.set_num_threads(5)
    assert torch.equal(module(*inputs), one_by_one)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", [INT8, INT4], ids=str)
def test_rounding_is_within_half_a_step(scheme, dtype):
    matrix = (torch.randn(6, 64) * torch.tensor([0, 1e-6, 1e-2, 1, 1, 1e3])[:, None]).to(dtype)
    matrix[4] = 3
    groups = matrix.float().view(6, -1, scheme.group or 64)
    span = 2 * groups.abs().amax(2) if scheme.symmetric else groups.amax(2) - groups.amin(2)
    error = (round_to(scheme, matrix).values() - matrix).view_as(groups).abs().amax(2)
    assert (error <= 0.6 * span / (2**scheme.bits - 1) + 1e-4).all()


@pytest.mark.parametrize("starts", [[0, 4], [1, 2, 4], [0, 5, 4], [0, 2, 5], [0, 2, 3]])
def test_bad_arguments_never_reach_the_kernel(starts):
    with pytest.raises(ValueError, match="do not fit"):
        PackedStack(torch.ones(2, 3, 8))(torch.ones(4, 8), torch.tensor(starts))
