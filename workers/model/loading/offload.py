"""With modules on disk, accelerate's hooks fetch each one's weights as it runs."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn

from workers.model.loading.verify import part_of


def folder() -> Path:
    """For weights that can't be read from the checkpoint as they are. Killed workers can't tidy up, so we do."""
    for old in Path(tempfile.gettempdir()).glob("baton-offload-*-*"):
        pid = old.name.split("-")[2]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(old, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"baton-offload-{psutil.Process().pid}-"))


def redirect(model: nn.Module, devices: Mapping[str, torch.device]) -> None:
    """Run each part on its planned device. Of several GPUs, accelerate takes whichever a set yields first."""
    # The model's own hook would move `logits_to_keep` to that GPU, from where it can't index another's tensor.
    remove_hook_from_module(model)
    for name, module in model.named_modules():
        if (outer := getattr(module, "_hf_hook", None)) is None:
            continue
        for hook in getattr(outer, "hooks", [outer]):  # a module with two names has a hook for each
            hook.execution_device = devices[part_of(name, devices)]
            if getattr(hook, "offload", False):
                hook.weights_map.dataset.device = None  # read into RAM, and not by way of that GPU
