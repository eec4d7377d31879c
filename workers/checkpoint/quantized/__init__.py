"""Quantised weights: one description, and a reader into it for each format. `formats` lists those of files."""

from workers.checkpoint.quantized.rounding import round_to
from workers.checkpoint.quantized.torchao import read, scheme_of
from workers.checkpoint.quantized.weight import INT4, INT8, QuantizedWeight, Scheme, StoredWeight, Unsupported, Weight

__all__ = [
    "INT4",
    "INT8",
    "QuantizedWeight",
    "Scheme",
    "StoredWeight",
    "Unsupported",
    "Weight",
    "read",
    "round_to",
    "scheme_of",
]
