"""What a GGUF or ready-quantised checkpoint holds for a model, and which of it can stay packed."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from workers.checkpoint.gguf import index as gguf_index
from workers.checkpoint.quantized import QuantizedWeight, StoredWeight, Unsupported, formats
from workers.checkpoint.quantized.reshaping import common_scheme, joined, with_inputs, with_outputs
from workers.checkpoint.quantized.weight import Computed, Entries, Lazy, Stored
from workers.checkpoint.weight_files import checkpoint_files
from workers.common.errors import StartupError
from workers.common.units import format_size
from workers.model import experts
from workers.model.loading import quantize
from workers.model.loading.split import Cut, RankPlan
from workers.model.loading.stacking import as_stacks

NOTICEABLE = 0.02  # of a checkpoint's bytes


@dataclass
class Contents:
    """A checkpoint's tensors, none of which has been read."""

    plain: dict[str, Lazy] = field(default_factory=dict)  # by the checkpoint's names, for transformers to load
    packed: dict[str, Stored] = field(default_factory=dict)  # by the model's
    warnings: list[str] = field(default_factory=list)

    def sizes(self) -> dict[str, int]:
        return {name: _nbytes(each) for name, each in self.packed.items()}

    def share(self, plan: RankPlan) -> dict[str, Stored]:
        """One rank's part of what is packed. Raises Unsupported."""
        return {name: _cut(each, plan.cuts[name]) if name in plan.cuts else each for name, each in self.packed.items()}


def find(name: str, folder: Path, model: Any, stated: dict[str, Any] | None) -> Entries | None:
    """None if the checkpoint is for transformers to read, or is not on this machine."""
    if index := gguf_index.read(folder):
        from workers.checkpoint.gguf import tensors

        try:
            return tensors.read(index, model.config, {key: each.shape for key, each in model.state_dict().items()})
        except Unsupported as kind:
            raise StartupError(f"{name} is a GGUF file with {kind}, which Baton can't run. Use the original.") from None
    if not stated:
        return None
    files = checkpoint_files(folder)
    try:
        formats.typical(stated)
        if files and files[0].suffix != ".safetensors":
            raise Unsupported("pickled weights")
        return formats.read(files, stated) if files and any(each.exists() for each in files) else None
    except Unsupported as kind:
        formats.leave_to_transformers(name, stated, kind)
        return None
    except (OSError, ValueError) as error:
        raise StartupError(f"Could not read the weights of {name}: {error}. Copy or download them again.") from None


def sort_out(entries: Entries, model: Any, widen: bool = False) -> Contents:
    """With `widen`, nothing stays packed."""
    shapes, mapping = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, conversions.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, conversions.WeightConverter)]

    @cache
    def renamed(key: str) -> tuple[str, str | None]:
        """The model's name for it, and the pattern of the converter that takes it."""
        if key in shapes:
            return key, None
        name, pattern = conversions.rename_source_key(key, renamings, converters, model.base_model_prefix, shapes)
        return name, pattern

    contents, entries = Contents(), as_stacks(entries, model, lambda key: renamed(key)[0])
    sources: dict[str, dict[str | None, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for key in sorted(entries, key=conversions.dot_natural_key):
        name, pattern = renamed(key)
        sources[name][pattern][key] = _unpadded(entries[key], shapes[name].shape) if name in shapes else entries[key]

    packed = {name: _assemble(each, converters) for name, each in sources.items() if name in shapes and not widen}
    packed = {name: each for name, each in packed.items() if each and _fits(model, name, each)}
    mixtures = experts.find(model)
    for owner, module in mixtures.items():  # its forward pass takes both stacks packed, or neither
        stacks = [f"{owner}.{each}" for each in experts.stack_names(module)]
        for name in () if all(each in packed for each in stacks) else stacks:
            packed.pop(name, None)
    widened: dict[str, int] = {}
    for name, by_pattern in sources.items():
        if stored := packed.get(name):
            contents.packed[name] = stored
            continue
        transposed = getattr(mixtures.get(name.rpartition(".")[0]), "is_transposed", False)
        for key, entry in (item for each in by_pattern.values() for item in each.items()):
            is_quantized = isinstance(entry, StoredWeight | list)
            contents.plain[key] = Computed(partial(_values, entry, transposed)) if is_quantized else entry
            if is_quantized and name in shapes:
                widened[key] = _nbytes(entry)
    if not widen and sum(widened.values()) > NOTICEABLE * sum(contents.sizes().values()):
        contents.warnings.append(
            f"{format_size(sum(widened.values()))} of quantised weights are widened as they load, such as "
            f"{max(widened, key=widened.__getitem__)}: Baton has no packed form of such a layer."
        )
    return contents


def guess_sizes(model: Any, stated: dict[str, Any]) -> dict[str, int] | None:
    """As `Contents.sizes`, from the config alone. None for a format that transformers reads."""
    try:
        scheme, left_alone = formats.typical(stated), formats.left_alone(stated)
    except Unsupported:
        return None
    head, mixtures, sizes = model.get_output_embeddings(), experts.find(model), {}
    decoder = set(model.get_decoder().modules()) if hasattr(model.config, "vision_config") else set(model.modules())
    for name, module in model.named_modules():
        if module not in decoder or left_alone.search(name) or (module is head and not stated.get("lm_head")):
            continue
        if name in mixtures:
            for stack in experts.stack_names(module):
                count, *shape = experts.matrices(module, stack).shape
                sizes[f"{name}.{stack}"] = count * scheme.nbytes(*shape)
        elif type(module) is nn.Linear and not quantize.KEPT.search(name):
            sizes[f"{name}.weight"] = scheme.nbytes(*module.weight.shape)
    return sizes


def _unpadded(entry: Lazy | Stored, shape: torch.Size) -> Lazy | Stored:
    """AutoRound may fill up a row's last group."""
    if isinstance(entry, StoredWeight) and shape and 0 < entry.shape[1] - shape[-1] < (entry.scheme.group or 0):

        def read(start: int, stop: int) -> QuantizedWeight:
            piece = entry.read(start, stop)
            return replace(piece, levels=piece.levels[:, : shape[-1]])

        return replace(entry, shape=(entry.shape[0], shape[-1]), read=read)
    return entry


def _assemble(by_pattern: dict[str | None, dict[str, Any]], converters: list[Any]) -> Stored | None:
    """One tensor of the model's from the checkpoint's: as it is, or a stack from each expert's matrices."""
    found = [entry for each in by_pattern.values() for entry in each.values()]
    if list(by_pattern) == [None]:
        return found[0] if len(found) == 1 and isinstance(found[0], StoredWeight | list) else None
    if None in by_pattern or not all(isinstance(each, StoredWeight) for each in found):
        return None
    converter = next(each for each in converters if next(iter(by_pattern)) in each.source_patterns)
    steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
    stacking = [(conversions.MergeModulelist, 0), (conversions.Concatenate, 1)]
    parts = [list(by_pattern.get(each, {}).values()) for each in converter.source_patterns]
    if steps != stacking[: len(parts)] or len({(len(each), each[0].shape) if each else None for each in parts}) > 1:
        return None
    return [joined(each) for each in zip(*parts, strict=True)]


def _fits(model: Any, name: str, stored: Stored) -> bool:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    if isinstance(stored, list):
        is_stack = hasattr(module, "has_gate") and attribute in experts.stack_names(module)
        shapes = {(len(stored), *each.shape) for each in stored}
        return is_stack and shapes == {tuple(experts.matrices(module, attribute).shape)}
    is_layer = type(module) is nn.Linear or isinstance(module, nn.Embedding)
    return is_layer and attribute == "weight" and module.weight.shape == stored.shape


def _cut(stored: Stored, cut: Cut) -> Stored:
    if isinstance(stored, list):
        return [(with_outputs, with_inputs)[cut.dimension - 1](each, cut.runs) for each in stored]
    return (with_outputs, with_inputs)[cut.dimension](stored, cut.runs)


def _values(stored: Stored, transposed: bool) -> Tensor:
    if isinstance(stored, StoredWeight):
        return stored.values()
    return torch.stack([each.values().T if transposed else each.values() for each in stored])


def _nbytes(stored: Stored) -> int:
    matrices = stored if isinstance(stored, list) else [stored]
    return len(matrices) * common_scheme([each.scheme for each in matrices]).nbytes(*matrices[0].shape)
