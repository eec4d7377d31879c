"""Gives freed memory back to the system."""

import ctypes
import gc
import sys


def trim_heap() -> None:
    """glibc keeps freed blocks to itself, which after loading can be as much again as what was loaded."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
