"""A GGUF model's weights under transformers' names, with what llama.cpp's converter did to them undone."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from workers.checkpoint.gguf.architectures import ARCHITECTURES
from workers.checkpoint.gguf.index import Index
from workers.checkpoint.quantized import ggml
from workers.checkpoint.quantized.files import FileTensor
from workers.checkpoint.quantized.reshaping import joined
from workers.checkpoint.quantized.weight import Computed, Entries, Lazy, Stored, Unsupported

# The converter's own renamings, before its table of names.
RENAMED = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"_proj_bias$": "_proj.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
}
# Those that the config has taken in, and a vision tower's in Ollama's files.
NOT_WEIGHTS = re.compile(r"rope_|v\.|mm\.|a\.")
SHARED_KV = re.compile(r"blk\.\d+\.attn_(k|v|k_norm)\.")


def read(index: Index, config: Any, shapes: Mapping[str, torch.Size]) -> Entries:
    """`shapes` are those of the model's tensors. Raises Unsupported if the file has others, which would count."""
    (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == index.architecture)
    table = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    entries: Entries = {}
    used = set()
    for name, shape in shapes.items():
        if sources := _sources(table, name, index):
            entries[name] = _entry(index, config, name, shape, sources)
            used.update(sources)
    for name in set(index.tensors) - used:
        is_extra = name.startswith("blk.") and int(name.split(".")[1]) >= config.num_hidden_layers  # a multi-token head
        is_shared = getattr(config, "num_kv_shared_layers", 0) and SHARED_KV.match(name)
        if not (is_extra or is_shared or NOT_WEIGHTS.match(name)):
            raise Unsupported(f"the tensor {name}")
    return entries


def _sources(table: Any, name: str, index: Index) -> list[str]:
    """One, or for the experts' first stack perhaps its two halves."""
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    own = table.get_name(re.sub(r"\.experts\.gate_up_", ".experts.down_", name), (".weight", ".bias", ".scale"))
    if own is None and (match := re.fullmatch(r"model\.layers\.(\d+)\..*experts\.\w+(\.\w+)", name)):
        own = f"blk.{match[1]}.ffn_down_exps{match[2]}"
    choices = [[own]]
    if own and ".experts.gate_up_" in name:
        choices = [[own.replace("_down_", f"_{each}_") for each in parts] for parts in (["gate_up"], ["gate", "up"])]
    return next((each for each in choices if all(source in index.tensors for source in each)), [])


def _entry(index: Index, config: Any, name: str, shape: torch.Size, sources: list[str]) -> Lazy | Stored:
    infos = [index.tensors[each] for each in sources]
    kinds = [each.kind for each in infos]
    files = []
    for info in infos:
        dtype, outer = ggml.FLOATS.get(info.kind, torch.uint8), info.shape[:-1]
        width = info.nbytes // math.prod(outer) // dtype.itemsize
        files.append(FileTensor(index.files[info.part], info.offset, dtype, (*outer, width)))
    interleaved = ARCHITECTURES[index.architecture].interleaved
    rows, columns = _orders(index, config, name, infos[0].shape)
    if all(kind in ggml.TYPES for kind in kinds):
        if len(infos[0].shape) == 2:
            return ggml.matrix(kinds[0], files[0], rows, columns)
        halves = [[ggml.matrix(kind, each) for each in file.unbind()] for kind, file in zip(kinds, files, strict=True)]
        return [joined(parts, interleaved) for parts in zip(*halves, strict=True)]
    if any(kind in ggml.TYPES for kind in kinds):
        raise Unsupported(f"{sources[0]} and {sources[1]} of which only one is quantised")
    adds_one = ARCHITECTURES[index.architecture].adds_one and re.search(r"(?<!linear_attn\.)norm\.weight$", name)
    return Computed(partial(_plain, name, shape, files, rows, columns, interleaved, bool(adds_one)))


def _plain(
    name: str,
    shape: torch.Size,
    files: list[FileTensor],
    rows: Tensor | None,
    columns: Tensor | None,
    interleaved: bool,
    adds_one: bool,
) -> Tensor:
    tensor, *rest = (each[... if rows is None else rows] for each in files)
    if rest:
        tensor = torch.stack([tensor, *rest], 2).flatten(1, 2) if interleaved else torch.cat([tensor, *rest], 1)
    if columns is not None:
        tensor = tensor[:, columns.argsort()]
    if interleaved and tensor.ndim == 3:
        tensor = tensor.mT.contiguous()
    if name.endswith(".A_log"):
        tensor = tensor.neg().log()
    if tensor.squeeze().shape == tuple(each for each in shape if each != 1):  # others are refused as they are loaded
        tensor = tensor.reshape(shape)
    return tensor - 1 if adds_one else tensor


def _orders(index: Index, config: Any, name: str, shape: tuple[int, ...]) -> tuple[Tensor | None, Tensor | None]:
    """The file's row for each output, and the input for each of its columns. None where nothing was moved."""
    if ARCHITECTURES[index.architecture].pairs_rotary and re.search(r"\.[qk]_proj\.", name):
        return _indices(shape[0]).view(-1, config.head_dim // 2, 2).mT.flatten(), None
    part = re.search(r"\.linear_attn\.(in_proj_(qkv|z|a|b)|conv1d|A_log|dt_bias|out_proj)\b", name)
    if not part or config.linear_num_value_heads == config.linear_num_key_heads:
        return None, None
    # The file has the first value head of every key head, then every second one, and so on.
    size = 1 if part[1] in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else config.linear_value_head_dim
    values = config.linear_num_value_heads * size
    tiled = _indices(values).view(config.linear_num_key_heads, -1, size).transpose(0, 1).flatten()
    if part[1] == "out_proj":
        return None, tiled
    return torch.cat([_indices(shape[0] - values), shape[0] - values + tiled.argsort()]), None


_indices = partial(torch.arange, device="cpu")
