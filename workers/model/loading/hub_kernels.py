"""A gate on the kernels that transformers downloads and runs.

`use_kernels=False` stops most. Quantisers, and a few models such as RWKV, fetch theirs whatever it says.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import constants
from transformers.integrations import hub_kernels

from workers.checkpoint.hub_timeout import hub_deadline

log = logging.getLogger("baton")

_download: Any = getattr(hub_kernels, "get_kernel_hub", None)


def gate(model: str, allowed: bool) -> list[str]:
    """Returns a list that gains a warning for each kernel fetched from now on. FP8's come at the first forward pass."""
    warnings: list[str] = []

    def fetch(name: str, **options: Any) -> Any:
        if not allowed:  # transformers takes this error to mean that there is no such kernel, and uses torch
            raise FileNotFoundError(f"Baton runs the hub's kernel {name} only with --trust-remote-code.")
        if (warning := f"{model} needs the kernel {name}, which is code downloaded from the hub.") not in warnings:
            log.warning(warning)
            warnings.append(warning)
        try:
            with hub_deadline().applied(has_fallback=True):
                return _download(name, **options)
        except ConnectionError as error:
            log.warning("Looking for a cached copy of %s, since the hub gave no answer (%s)", name, error)
            constants.HF_HUB_OFFLINE = True  # only so does the library that fetches them look in its cache
            return _download(name, **options)

    hub_kernels.get_kernel_hub = fetch
    return warnings


@contextmanager
def restoring_gate() -> Iterator[None]:
    """For loading a second model, whose gate must not outlast it."""
    usual = getattr(hub_kernels, "get_kernel_hub", None)
    try:
        yield
    finally:
        hub_kernels.get_kernel_hub = usual
