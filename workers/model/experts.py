"""A mixture's experts as two products over rows that are sorted by expert.

transformers keeps the experts' weights in two stacks, each one tensor. Where a `Stack` has taken such a tensor's place,
quantised or packed, `forward` here runs the module. The module's own gate, biases and norm still apply.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, auto_experts_forward

from workers.model.quantized import Stack

NAME = "baton_stacks"
# torch's CPU activations round a run's last few numbers in another way than the rest. So a row keeps its bits in any
# batch only if runs end at whole vectors, and are too short for threads to share.
VECTOR, UNSHARED = 64, 16384


def find(model: nn.Module) -> dict[str, Any]:
    """The modules that transformers runs through its `ExpertsInterface`, by name."""
    return {
        name: each
        for name, each in model.named_modules()
        if hasattr(each, "is_transposed") and hasattr(each, "has_gate")
    }


def stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def matrices(experts: Any, name: str) -> Any:
    """A `Stack`, or a tensor of the same shape."""
    stack = getattr(experts, name, None)
    return stack.mT if experts.is_transposed and isinstance(stack, Tensor) else stack


def is_plain(experts: Any) -> bool:
    """Whether its stacks are tensors of floats, as they are unless something has quantised them."""
    stacks = [getattr(experts, name, None) for name in stack_names(experts)]
    floats = (isinstance(each, Tensor) and each.is_floating_point() and each.itemsize > 1 for each in stacks)
    return all(floats) and not any(hasattr(each, "__tensor_flatten__") for each in stacks)


def replace_stacks(experts: Any, make: Callable[[Any], Stack]) -> None:
    """`make` is given what `matrices` gives. Each old stack is freed before the next is read."""
    for name in stack_names(experts):
        set_stack(experts, name, make(matrices(experts, name)))


def set_stack(experts: Any, name: str, stack: Stack) -> None:
    delattr(experts, name)
    setattr(experts, name, stack)
    experts.config._experts_implementation = NAME


def forward(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """hidden: [T, width]. chosen and shares: [T, top k], each token's experts and their weights."""
    if not isinstance(experts.down_proj, Stack):  # on another kind of device, say
        usual: Tensor = auto_experts_forward(experts, hidden, chosen, shares)
        return usual
    by_expert, order = chosen.flatten().sort()
    starts = torch.searchsorted(by_expert, torch.arange(experts.down_proj.shape[0] + 1, device=hidden.device))

    def product(name: str, x: Tensor) -> Tensor:
        result: Tensor = getattr(experts, name)(x, starts)
        return result.add_(getattr(experts, f"{name}_bias")[by_expert]) if experts.has_bias else result

    first, second = stack_names(experts)
    rows = product(second, _activate(experts, product(first, hidden[order // chosen.shape[1]])))
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows.to(hidden.dtype), by_expert)
    weighted = torch.empty_like(rows).index_copy_(0, order, rows).view(*chosen.shape, -1).float() * shares[..., None]
    total, *others = weighted.unbind(1)
    return sum(others, total).to(hidden.dtype)  # in one order, which `Tensor.sum` doesn't promise


def _activate(experts: Any, inner: Tensor) -> Tensor:
    gate = experts._apply_gate if experts.has_gate else experts.act_fn
    width = experts.down_proj.shape[2]
    rows = max(1, UNSHARED // width) if width % VECTOR == 0 else 1
    return torch.cat([gate(part) for part in inner.split(rows if inner.is_cpu else len(inner))])


ExpertsInterface.register(NAME, forward)
