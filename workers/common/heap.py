"""Gives freed memory back to the system."""

import ctypes
import gc
import sys
import threading

M_MMAP_THRESHOLD = -3


def return_large_blocks() -> None:
    """Make glibc unmap every large block that is freed. After the first, it would keep those of that size."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_MMAP_THRESHOLD, 2**19)


def trim_heap() -> None:
    """Release the freed blocks that glibc keeps, which after loading can be as much again as what was loaded."""
    gc.collect()
    _trim()


def trim_heap_later() -> None:
    """`trim_heap` for a process that serves: on another thread, and with no collection, which stops every thread."""
    threading.Thread(target=_trim, name="trim", daemon=True).start()


def _trim() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
