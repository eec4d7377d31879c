"""AWQ, in the GEMM layout that AutoAWQ and AutoRound save."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from workers.checkpoint.quantized.files import FileTensor, Tensors, fields, signed
from workers.checkpoint.quantized.grouped import group_size, grouped, scheme_for
from workers.checkpoint.quantized.weight import Scheme, StoredWeight, Unsupported

BITS = 4
PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs in their word


def typical(config: dict[str, Any]) -> Scheme:
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if layout != "gemm" or config.get("backend") == "llm-awq":
        raise Unsupported(f"the layout {'llm-awq' if layout == 'gemm' else layout}")
    if config.get("bits", BITS) != BITS:
        raise Unsupported(f"weights of {config['bits']} bits")
    return scheme_for(BITS, config.get("group_size", 128), symmetric=False)


def read(tensors: Tensors, config: dict[str, Any]) -> Iterator[tuple[str, StoredWeight]]:
    for name in tensors.owners(".qweight"):
        yield f"{name}.weight", _matrix(tensors, name, config)


def _matrix(tensors: Tensors, name: str, config: dict[str, Any]) -> StoredWeight:
    packed, zeros, scales = (tensors.pop(f"{name}.{each}") for each in ("qweight", "qzeros", "scales"))
    (groups, outputs), inputs = scales.shape, packed.shape[0]
    if packed.shape[1] * len(PLACES) != outputs:
        raise Unsupported(f"the layout of {name}")
    group = group_size(inputs, groups, config.get("group_size"))
    return grouped(
        (outputs, inputs),
        BITS,
        group,
        partial(_levels, packed),
        lambda rows: scales[:, rows].T,
        partial(_levels, zeros),
    )


def _levels(packed: FileTensor, rows: slice) -> Tensor:
    """packed: [any, outputs / 8]"""
    numbers = fields(packed[:, rows.start // 8 : rows.stop // 8], BITS)
    return signed(numbers.unflatten(1, (-1, 8))[..., PLACES].flatten(1).T, BITS)
