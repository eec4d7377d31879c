"""Latent attention that never expands what it has cached.

A head's key is its matrix times the token's latent, and so is its value. So the first matrix can be applied to the
query instead, and the second to the result, and all heads attend over the latent as if it were one KV head.
transformers' latent layers share a method, `expand_kv`, which is all that is replaced here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.decoder import is_hooked


class HeadLinear(nn.Module):
    """A matrix for each head: [T, heads, inputs] -> [T, heads, outputs]."""

    def __init__(self, matrices: Tensor) -> None:
        super().__init__()
        self.matrices = matrices  # [heads, outputs, inputs]; no parameter, since it may be a view of one

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(x.transpose(0, 1), self.matrices.mT).transpose(0, 1)


def is_latent(module: Any) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def keep_compressed(model: nn.Module) -> None:
    """Have Baton's attention functions given the latent as their key, and the rotated part as their value."""
    module: Any
    for module in filter(is_latent, model.modules()):
        module.expand_kv = partial(_expand_kv, module)


def restore(model: nn.Module) -> None:
    for module in list(filter(is_latent, model.modules())):
        for name in {"expand_kv", "to_latent", "from_latent"} & {*vars(module), *module._modules}:
            delattr(module, name)


def _expand_kv(module: Any, latent: Tensor, rotated: Tensor) -> Any:
    if module.config._attn_implementation.startswith("baton_"):
        return latent, rotated
    return type(module).expand_kv(module, latent, rotated)


def attend(
    module: Any, query: Tensor, latent: Tensor, rotated: Tensor, paged: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """query: [T, heads, size]. latent, rotated: [T, 1, any]. `paged` takes the queries and keys in latent form."""
    plain = query.shape[2] - rotated.shape[2]
    if not hasattr(module, "to_latent"):  # only now, since an offloaded layer has its weights only while it runs
        keys, values = _matrix(module.kv_b_proj, latent).unflatten(0, (query.shape[1], -1)).tensor_split([plain], 1)
        module.to_latent, module.from_latent = HeadLinear(keys.mT), HeadLinear(values)
    query = torch.cat([module.to_latent(query[..., :plain]), query[..., plain:]], -1)
    result: Tensor = module.from_latent(paged(query, torch.cat([latent, rotated], -1)))
    return result


def _matrix(projection: Any, latent: Tensor) -> Tensor:
    """[outputs, inputs]. However a layer is quantised or wrapped, what it makes of the identity is its matrix."""
    if type(projection) is nn.Linear and type(projection.weight) is nn.Parameter and not is_hooked(projection):
        return projection.weight.detach()
    matrix: Tensor = projection(torch.eye(latent.shape[2], dtype=latent.dtype, device=latent.device)).T
    return matrix.contiguous()
