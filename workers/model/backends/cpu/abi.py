"""The kernels' structs, field for field, each named as in C with a C in front. The C sources explain the fields."""

import math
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
    GROUPS = 4
    BFLOAT16_DOT = 5
    INT8_DOT = 6
    NIBBLE_DOT = 7
    BYTE_DOT = 8
    HALF_DOT = 9
    FP8 = 10


FLOAT_FORMATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}


def pointer(tensor: Tensor | None) -> c_void_p:
    """The caller keeps the tensor alive for as long as the pointer is in use."""
    if tensor is not None and not tensor.is_cpu:
        raise ValueError(f"the kernels cannot read a tensor on {tensor.device}")
    return c_void_p(None if tensor is None else tensor.data_ptr())


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class CMatrix(Structure):
    _fields_ = _fields(
        (c_void_p, "panels scales bias"),
        (c_int64, "inputs outputs format"),
        (c_int64, "bits group_shift symmetric fp8 scale_format"),
        (c_void_p, "table order"),
    )


class CRows(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "stride"))


def rows(tensor: Tensor) -> CRows:
    """Of contiguous float32 [rows, ...]."""
    return CRows(pointer(tensor), math.prod(tensor.shape[1:]))


class CBatch(Structure):
    _fields_ = _fields((c_void_p, "positions owners page_table"), (c_int64, "tokens table_width page_size"))


class CAttention(Structure):
    _fields_ = _fields(
        (c_void_p, "cache sinks"),
        (c_int64, "format slots heads kv_heads head_size window rank"),
        (c_double, "scale softcap"),
    )


class CRuns(Structure):
    _fields_ = _fields((c_void_p, "starts sources saves"), (c_int64, "sequences"))


class CConvolution(Structure):
    _fields_ = _fields((c_void_p, "weight bias states"), (c_int64, "channels width silu"))


class CRecurrence(Structure):
    _fields_ = _fields((c_void_p, "states"), (c_int64, "groups heads key_size value_size delta"))


class CScan(Structure):
    _fields_ = _fields((CRows, "query key value log_decay rate"))


class CNorm(Structure):
    _fields_ = _fields((c_void_p, "weight"), (c_int64, "size"), (c_double, "epsilon"))


class CRotation(Structure):
    _fields_ = _fields((c_int64, "table pairs neighbours step"))


class CMixture(Structure):
    _fields_ = _fields((CMatrix, "router"), (c_void_p, "gate_up down"), (c_int64, "top_k normalises"))


class CRouting(Structure):
    _fields_ = _fields((CRows, "scores rows inner"), (c_void_p, "shares chosen places starts"))


class CDeltaNet(Structure):
    _fields_ = _fields(
        (CMatrix, "qkv gate rate decay"),
        (c_void_p, "decay_scale decay_bias"),
        (CNorm, "norm"),
        (CConvolution, "convolution"),
        (CRecurrence, "recurrence"),
    )


class CLowRank(Structure):
    _fields_ = _fields((c_void_p, "a b"), (c_int64, "rank format"), (c_double, "scale"))


class CLora(Structure):
    _fields_ = _fields((c_void_p, "tiles updates low"), (c_int64, "tile_count targets rank"))


class CTargets(Structure):
    _fields_ = _fields(
        (c_int64 * 3, "qkv"), (c_int64 * 2, "gate_up"), (c_int64, "output down shared_gate"), (c_int64 * 4, "delta_net")
    )


class CLayer(Structure):
    _fields_ = _fields(
        (CNorm, "attention_norm query_norm key_norm attention_out_norm mlp_norm mlp_out_norm"),
        (CMatrix * 3, "qkv"),
        (CMatrix * 2, "gate_up"),
        (CMatrix, "output down shared_gate"),
        (CMixture, "mixture"),
        (CAttention, "attention"),
        (CRotation, "rotation"),
        (CDeltaNet, "delta_net"),
        (c_int64, "gated gelu"),
        (c_double, "update_scale"),
        (CTargets, "targets"),
    )


class CDecoder(Structure):
    _fields_ = _fields(
        (c_void_p, "layers"),
        (c_int64, "layer_count"),
        (CNorm, "norm"),
        (CMatrix, "head"),
        (c_double, "logit_scale logit_cap"),
        (CRows, "state normed update qkv decays rates gates attended inner"),
        (CRouting, "routing"),
        (c_int64, "head_target"),
    )


class CAngles(Structure):
    _fields_ = _fields((CRows, "cos sin"))


class CTokens(Structure):
    _fields_ = _fields((CBatch, "full windowed"), (CLora, "lora"))


class CBlock(Structure):
    _fields_ = _fields((CTokens, "tokens"), (c_int64, "first_row in_all_layers"))


class CImages(Structure):
    _fields_ = _fields((c_void_p, "rows embeddings blocks"), (c_int64, "count depth block_count"))


class CStep(Structure):
    _fields_ = _fields(
        (CTokens, "all wanted"),
        (c_void_p, "wanted_rows"),
        (CRuns, "runs"),
        (CImages, "images"),
        (c_void_p, "tables logits"),
    )
