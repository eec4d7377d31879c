"""Gives freed memory back to the system."""

import ctypes
import gc
import sys

M_MMAP_THRESHOLD = -3


def return_large_blocks() -> None:
    """Once glibc has freed a large block it keeps later ones of that size, so large requests would stay resident."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_MMAP_THRESHOLD, 2**19)


def trim_heap() -> None:
    """glibc keeps freed blocks to itself, which after loading can be as much again as what was loaded."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
