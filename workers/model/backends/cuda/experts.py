"""A mixture's experts as two grouped products that never wait for the host, under transformers' `ExpertsInterface`."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from workers.model.backends.cuda.kernels import experts as kernels
from workers.model.backends.cuda.products import ProductTile, operands
from workers.model.experts import is_plain, matrices, stack_names
from workers.model.quantized import QuantizedStack

NAME = "baton"


# By bytes an element: for a few rows an expert, where reading the weights is all that counts, and for many.
TILES = {
    2: (ProductTile(16, 64, 128, 4), ProductTile(64, 128, 64, 8)),
    4: (ProductTile(16, 64, 32, 4), ProductTile(32, 64, 32, 8)),
}


def supports(experts: Any) -> bool:
    """`experts` is a module that transformers runs through its interface."""
    stacks = [getattr(experts, name) for name in stack_names(experts)]
    if all(isinstance(each, QuantizedStack) for each in stacks):
        stacks, dtype = [each.levels for each in stacks], stacks[0].dtype
    elif is_plain(experts):
        dtype = stacks[0].dtype
    else:
        return False
    in_place = all(each.is_cuda and each.is_contiguous() for each in stacks)
    return in_place and dtype.itemsize in TILES and not getattr(experts, "has_post_expert_norm", False)


def forward(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """hidden: [T, width]. chosen and shares: [T, top k], each token's experts and their weights."""
    first, second = stack_names(experts)
    by_expert, order = chosen.flatten().sort()
    starts = torch.searchsorted(
        by_expert, torch.arange(experts.down_proj.shape[0] + 1, device=hidden.device), out_int32=True
    )

    def product(name: str, x: Tensor, shares: Tensor | None) -> Tensor:
        stack, bias = matrices(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None
        (count, outputs, inputs), pairs, x = stack.shape, len(order), x.to(stack.dtype).contiguous()
        narrow, wide = TILES[stack.dtype.itemsize]
        tile, by_pair = narrow if pairs <= narrow.rows * count else wide, pairs <= count
        result = x.new_empty(pairs, outputs)
        if isinstance(stack, QuantizedStack):
            tensors, tile, scheme = operands(stack, x, tile)
            tensors, strides = (*tensors, stack.order), (0, 0)
        else:
            tensors, scheme, strides = (x, None, stack, None, None, None, None), {}, stack.stride()[1:]
        kernels.grouped_product[pairs if by_pair else count + pairs // tile.rows, -(-outputs // tile.columns)](
            *(*tensors, bias, shares, result, by_expert, order, starts),
            EXPERTS=count,
            TOP_K=chosen.shape[1],
            INPUTS=inputs,
            OUTPUTS=outputs,
            OUTPUT_STRIDE=strides[0],
            INPUT_STRIDE=strides[1],
            BY_PAIR=by_pair,
            **scheme,
            **tile.options,
        )
        return result

    with torch.cuda.device_of(hidden):
        inner = product(first, hidden, None)
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        outputs = product(second, inner, shares.flatten().contiguous())
    return outputs.view(*chosen.shape, -1).sum(1).to(hidden.dtype)


ExpertsInterface.register(NAME, forward)
