"""With modules on disk, accelerate's hooks fetch each one's weights as it runs."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn

from workers.common.errors import StartupError
from workers.model.loading.unmap import in_private_file, is_mapped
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
    for name, hook in _hooks(model):
        hook.execution_device = devices[part_of(name, devices)]
        if getattr(hook, "offload", False):
            hook.weights_map.dataset.device = None  # read into RAM, and not by way of that GPU


def leave_checkpoint(model: nn.Module) -> None:
    """Have the hooks read from copies. They would open the checkpoint at every step, whatever it held by then."""
    loaders = [hook.weights_map.dataset for _, hook in _hooks(model) if getattr(hook, "offload", False)]
    for loader in {id(each): each for each in loaders}.values():
        in_memory = {name: each.clone() if is_mapped(each) else each for name, each in loader.state_dict.items()}
        entries = {name: entry for name, entry in loader.index.items() if entry.get("safetensors_file")}
        names = {id(entry): name for name, entry in entries.items()}  # tied weights share an entry
        try:
            copies = in_private_file(names.values(), loader.__getitem__)
        except OSError as error:
            raise StartupError(
                f"Could not copy the modules on disk to {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR to a folder with room for them."
            ) from None
        loader.state_dict = {name: copies[names[id(entry)]] for name, entry in entries.items()} | in_memory


def _hooks(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        if (outer := getattr(module, "_hf_hook", None)) is not None:
            for hook in getattr(outer, "hooks", [outer]):  # a module with two names has a hook for each
                yield name, hook
