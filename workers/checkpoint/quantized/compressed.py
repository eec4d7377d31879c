"""compressed-tensors, as llm-compressor saves it: packed integers, int8, FP8, MXFP4 and NVFP4."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from workers.checkpoint.quantized import fp8, mxfp4
from workers.checkpoint.quantized.files import FileTensor, Tensors, fields, signed
from workers.checkpoint.quantized.grouped import group_size, grouped, scheme_for
from workers.checkpoint.quantized.weight import Code, Scheme, Stored, StoredWeight, Unsupported

LAYOUTS = {"pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8", "mixed-precision"}
FLOATS: dict[int, Code] = {4: "e2m1", 8: "e4m3"}


def typical(config: dict[str, Any]) -> Scheme:
    if (layout := config.get("format", "pack-quantized")).removesuffix("-quantized") not in LAYOUTS:
        raise Unsupported(f"the layout {layout}")
    if config.get("transform_config"):
        raise Unsupported("transforms")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsupported("sparsity")
    if not (kinds := _kinds(config)):
        raise Unsupported("no quantised weights")
    return max(map(_scheme, kinds), key=lambda each: each.bits)


def read(tensors: Tensors, config: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
    tensors.drop(fp8.CALIBRATION)
    kinds = _kinds(config)
    block = next((each["block_structure"] for each in kinds if each.get("block_structure")), None)
    for name in tensors.owners(".weight_scale"):
        if f"{name}.weight_packed" not in tensors:
            levels, scales = tensors.pop(f"{name}.weight"), tensors.pop(f"{name}.weight_scale")
            weight = fp8.matrix(levels, scales, block, tensors.pop(f"{name}.weight_zero_point", None))
        elif tensors[f"{name}.weight_packed"].dtype == torch.uint8:
            divisor = tensors.pop(f"{name}.weight_global_scale", None)
            packed, scales = tensors.pop(f"{name}.weight_packed"), tensors.pop(f"{name}.weight_scale")
            weight = mxfp4.matrix(packed, scales, divisor[...].item() if divisor else None)
        else:
            weight = _packed(tensors, f"{name}.weight", kinds)
        yield f"{name}.weight", weight
    for name in tensors.owners("_proj_packed"):
        yield f"{name}_proj", _stack(tensors, f"{name}_proj", kinds)
    if left := tensors.owners(".weight_g_idx"):
        raise Unsupported(f"act-order in {left[0]}, which is not packed")


def _kinds(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [each["weights"] for each in (config.get("config_groups") or {}).values() if each.get("weights")]


def _scheme(kind: dict[str, Any]) -> Scheme:
    bits, group = kind.get("num_bits", 8), kind.get("group_size") or (kind.get("block_structure") or [None])[-1]
    return scheme_for(
        bits, group, kind.get("symmetric", True), FLOATS[bits] if kind.get("type") == "float" else "integer"
    )


def _stack(tensors: Tensors, name: str, kinds: list[dict[str, Any]]) -> list[StoredWeight]:
    """All of a layer's experts in one tensor, [experts, outputs, words]."""
    packed, scales = tensors.pop(f"{name}_packed"), tensors.pop(f"{name}_scale")
    tensors.pop(f"{name}_shape", None)
    widths = {each.get("num_bits", 8) for each in kinds}
    if len(widths) > 1 or len(packed.shape) != 3 or packed.dtype != torch.int32 or packed.shape[:2] != scales.shape[:2]:
        raise Unsupported(f"the layout of {name}")
    bits = widths.pop()
    shape = packed.shape[1], packed.shape[2] * 32 // bits
    group = group_size(shape[1], scales.shape[-1], kinds[0].get("group_size"))

    def matrix(words: FileTensor, own: FileTensor) -> StoredWeight:
        return grouped(shape, bits, group, lambda rows: signed(fields(words[rows], bits), bits), own.__getitem__)

    return list(map(matrix, packed.unbind(), scales.unbind()))


def _packed(tensors: Tensors, name: str, kinds: list[dict[str, Any]]) -> StoredWeight:
    """The levels are packed along the inputs, [outputs, words], and the zero points along the outputs."""
    packed, scales, shape = (tensors.pop(f"{name}_{each}") for each in ("packed", "scale", "shape"))
    zero_points, (outputs, inputs) = tensors.pop(f"{name}_zero_point", None), shape[...].tolist()
    kind = next((each for each in kinds if -(-inputs * each.get("num_bits", 8) // 32) == packed.shape[1]), None)
    if kind is None or scales.shape[:1] != (outputs,):
        raise Unsupported(f"the layout of {name}")
    bits = kind.get("num_bits", 8)

    def zeros(rows: slice) -> Tensor:
        assert zero_points
        if zero_points.dtype != torch.int32:  # as its early versions saved them
            return zero_points[rows]
        words = zero_points[rows.start * bits // 32 : -(-rows.stop * bits // 32)]
        return signed(fields(words.T, bits)[:, : rows.stop - rows.start].T, bits)

    return grouped(
        (outputs, inputs),
        bits,
        group_size(inputs, scales.shape[1], kind.get("group_size")),
        levels=lambda rows: signed(fields(packed[rows], bits), bits),
        scales=scales.__getitem__,
        zeros=zeros if zero_points else None,
        group_of=tensors.pop(f"{name}_g_idx", None),
    )
