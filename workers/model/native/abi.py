"""The kernels' structs, field for field. The C sources say what each field means."""

from ctypes import Structure, c_double, c_int64, c_void_p
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    INT4 = 4


FLOAT_FORMATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}


def pointer(tensor: Tensor | None) -> c_void_p:
    """The caller keeps the tensor alive for as long as the pointer is in use."""
    if tensor is not None and not tensor.is_cpu:
        raise ValueError(f"the kernels cannot read a tensor on {tensor.device}")
    return c_void_p(None if tensor is None else tensor.data_ptr())


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields((c_void_p, "panels scales bias"), (c_int64, "inputs outputs format"))


class Rows(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "stride"))


class Batch(Structure):
    _fields_ = _fields((c_void_p, "positions owners page_table"), (c_int64, "tokens table_width page_size"))


class Attention(Structure):
    _fields_ = _fields(
        (c_void_p, "cache sinks"),
        (c_int64, "format slots heads kv_heads head_size window"),
        (c_double, "scale softcap"),
    )


class Norm(Structure):
    _fields_ = _fields((c_void_p, "weight"), (c_double, "epsilon"))


class Layer(Structure):
    _fields_ = _fields(
        (Norm, "attention_norm query_norm key_norm mlp_norm"),
        (Matrix, "query key value output gate up down"),
        (Attention, "attention"),
    )


class Decoder(Structure):
    _fields_ = _fields(
        (c_void_p, "layers"),
        (c_int64, "layer_count"),
        (Norm, "norm"),
        (Matrix, "head"),
        (Rows, "state normed queries keys values attended inner"),
    )


class Step(Structure):
    _fields_ = _fields((Batch, "batch"), (c_void_p, "cos sin"), (Batch, "wanted"), (c_void_p, "wanted_rows logits"))
