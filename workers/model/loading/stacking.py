"""Quantised experts in the layouts of published checkpoints that transformers has no conversion for."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workers.checkpoint.quantized import StoredWeight
from workers.checkpoint.quantized.reshaping import joined
from workers.checkpoint.quantized.weight import Computed, Entries, Lazy, Stored
from workers.model import experts

# As a tool that only knows linear layers saves them. Some put Gemma 4's under `moe`.
APART = re.compile(r"(?P<layer>.+?)(\.moe)?\.experts\.(?P<number>\d+)\.(?P<part>gate|up|down)_proj\.weight")
PARTS = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}


def as_stacks(entries: Entries, model: Any, name_of: Callable[[str], str]) -> Entries:
    """With each such stack under the model's name. `name_of` gives what transformers makes of a checkpoint's."""
    entries, mixtures = dict(entries), experts.find(model)
    keys: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for key in [each for each in entries if ".experts." in each]:
        name, entry = name_of(key), entries[key]
        owner, _, attribute = name.rpartition(".")
        if match := APART.fullmatch(name):
            keys[f"{match['layer']}.experts"][int(match["number"]), match["part"]] = key
        elif isinstance(entry, list) and entry[0].transposed and hasattr(module := mixtures.get(owner), attribute):
            is_as_kept = entry[0].shape == getattr(module, attribute).shape[1:]
            del entries[key]
            turned = is_as_kept == mixtures[owner].is_transposed
            entries[name] = [each.transposed() if turned and each.transposed else each for each in entry]
    for owner, module in mixtures.items():
        for stack in experts.stack_names(module) if owner in keys else ():
            wanted = [[(at, part) for part in PARTS[stack]] for at in range(len(getattr(module, stack)))]
            # A transposed module, as gpt-oss's, interleaves its gate. What is left here is reported as missing.
            if not module.is_transposed and all(each in keys[owner] for parts in wanted for each in parts):
                entries[f"{owner}.{stack}"] = _stack([[entries.pop(keys[owner][each]) for each in p] for p in wanted])
    return entries


def _stack(matrices: list[list[Any]]) -> Lazy | Stored:
    """Each expert's parts. Some layers' may have been left in 16 bits."""
    if all(isinstance(each, StoredWeight) for parts in matrices for each in parts):
        return list(map(joined, matrices))
    return Computed(partial(_values, matrices))


def _values(matrices: list[list[Any]]) -> Tensor:
    return torch.stack(
        [torch.cat([each.values() if isinstance(each, StoredWeight) else each[...] for each in p]) for p in matrices]
    )
