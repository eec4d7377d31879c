"""GPTQ, with act-order, as AutoGPTQ, GPTQModel and AutoRound save it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from workers.checkpoint.quantized.files import Tensors, fields, signed
from workers.checkpoint.quantized.grouped import group_size, grouped, scheme_for
from workers.checkpoint.quantized.weight import Scheme, StoredWeight, Unsupported

# What each layout has taken off its zero points.
LAYOUTS = {"gptq": 1, "gptq_v2": 0, "auto_round:auto_gptq": 1, "auto_round:gptqmodel": 0, "auto_round": 0}


def typical(config: dict[str, Any]) -> Scheme:
    if _layout(config) not in LAYOUTS:
        raise Unsupported(f"the layout {_layout(config)}")
    if config.get("rotation") or config.get("adapter"):
        raise Unsupported("rotations or an error-correcting adapter")
    return scheme_for(config.get("bits", 4), config.get("group_size", 128), config.get("sym", True))


def read(tensors: Tensors, config: dict[str, Any]) -> Iterator[tuple[str, StoredWeight]]:
    for name in tensors.owners(".qweight"):
        yield f"{name}.weight", _matrix(tensors, name, config)


def _layout(config: dict[str, Any]) -> str:
    if config.get("is_marlin_format"):
        return "marlin"
    stated = config.get("checkpoint_format") or config.get("format")
    own = config.get("packing_format", "auto_round:auto_gptq") if config["quant_method"] == "auto-round" else "gptq"
    return str(stated or own).lower()


def _matrix(tensors: Tensors, name: str, config: dict[str, Any]) -> StoredWeight:
    """The levels are packed along the inputs, [words, outputs], and the zero points along the outputs."""
    packed, packed_zeros, scales = (tensors.pop(f"{name}.{each}") for each in ("qweight", "qzeros", "scales"))
    groups, outputs = scales.shape
    bits = packed_zeros.shape[1] * packed_zeros.dtype.itemsize * 8 // outputs  # a layer may have its own
    inputs, half = packed.shape[0] * packed.dtype.itemsize * 8 // bits, 1 << bits - 1
    taken_off = LAYOUTS[_layout(config)]

    def zeros(rows: slice) -> Tensor:
        words = slice(rows.start * bits // 8, -(-rows.stop * bits // 8))
        own = fields(packed_zeros.as_bytes()[:, words], bits)[:, : rows.stop - rows.start]
        return signed(own.T + taken_off & (1 << bits) - 1, bits)

    # Some symmetric files are in one layout and labelled as the other, which kernels without zeros never notice.
    middle = {half - 1, half} if config.get("sym", True) else {half - taken_off}
    stored = fields(packed_zeros[...], bits)
    is_symmetric = int(stored.min()) == int(stored.max()) in middle
    return grouped(
        (outputs, inputs),
        bits,
        group_size(inputs, groups, config.get("group_size")),
        levels=lambda rows: signed(fields(packed[:, rows].T, bits), bits),
        scales=lambda rows: scales[:, rows].T,
        zeros=None if is_symmetric else zeros,
        group_of=tensors.pop(f"{name}.g_idx", None),
    )
