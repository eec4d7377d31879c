"""What the fork server imports for its workers, and the check that none of it has taken a GPU."""

import gc
import importlib
import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

from workers.common.heap import trim_heap
from workers.common.logs import NO_USER_TEXT
from workers.server.main import limit_spinning

log = logging.getLogger("baton")

NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"  # with it, asking whether there is a GPU doesn't start CUDA


def preload(folder: bytes) -> None:
    """Import what a worker needs for the model in this folder. No code of the model's own runs here."""
    limit_spinning()
    known, variables = len(sys.modules), os.environ.keys() & {NVML_CHECK}
    os.environ.setdefault(NVML_CHECK, "1")
    gc.disable()
    try:
        importlib.import_module("workers.model.startup")
        _prepare_architecture(json.loads(Path(os.fsdecode(folder), "config.json").read_bytes()))
    except Exception:  # the worker will meet it too, if it matters, and explain it
        log.debug("Preloading failed", exc_info=True, extra=NO_USER_TEXT)
    if not variables:
        del os.environ[NVML_CHECK]
    if len(sys.modules) > known:
        trim_heap()
        gc.freeze()  # or a fork's collections would copy every page
    gc.enable()


def _prepare_architecture(config: dict[str, Any]) -> None:
    for name in config.get("architectures", ()):
        getattr(importlib.import_module("transformers"), name, None)
    # The first call compiles the patterns of every architecture's names, which are over a thousand.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping(config["model_type"])


def leave_bad_fork() -> None:
    """Become a fresh process if an import has started a GPU's driver, which doesn't survive a fork."""
    torch = sys.modules.get("torch")
    if torch and (torch.cuda._is_in_bad_fork() or torch.xpu._is_in_bad_fork()):
        log.warning("A library starts the GPU's driver as it is imported, so each wake repeats the imports.")
        os.execv(sys.executable, [sys.executable, "-P", "-m", "workers", "run"])
