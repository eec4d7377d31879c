"""A model without its weights: enough to size it, choose its type and place it, from the config alone."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig

from workers import remote_code
from workers.devices.budget import budget
from workers.devices.dtypes import auto_dtypes
from workers.devices.inventory import Device
from workers.devices.placement import Placement, place
from workers.devices.shape import Part, Shape
from workers.engine.scheduler import MAX_SCORED
from workers.model.capacity import step_limits
from workers.model.loading import quantize
from workers.model.loading.tasks import auto_class, detect_task
from workers.model.native.build import can_build
from workers.model.native.decoder import FAMILIES
from workers.protocol.errors import StartupError
from workers.protocol.settings import ModelSettings

LIBRARIES = 512 * 2**20  # what torch and its workspaces take on a device before any activation
USEFUL_CONTEXT = 8192  # with less KV than this, another GPU or a smaller type is worth its cost
RUNS_FIRST = re.compile(r"rotary|rope")  # modules that are declared after the layers but run before them
RUNS_LAST = re.compile(r"final_layer_norm|project_out")  # and the reverse, in OPT and its kin
NO_KV = re.compile(r"mamba|linear|conv|recurrent")  # in a config's `layer_types`


class Skeleton:
    def __init__(self, settings: ModelSettings, folder: Path) -> None:
        self.settings = settings
        trust = settings.trust_remote_code
        try:
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
            self.saved_dtype = str(self.config.dtype).removeprefix("torch.")  # before `from_config` overwrites it
            self.task = detect_task(self.config, folder, settings)
            self.auto_class = auto_class(self.task, self.config)
            with init_empty_weights():
                self.model = self.auto_class.from_config(self.config, dtype=torch.float32, trust_remote_code=trust)
            self.model.tie_weights()
            self._untied = _untie_head(self.model, folder)
        except StartupError:
            raise
        except Exception as error:
            fallback = f"{settings.model} is not a model that transformers can load: {error}"
            raise StartupError(remote_code.explain(error, settings, folder) or fallback) from error
        self.text = self.config.get_text_config(decoder=True)
        stated = getattr(self.config, "quantization_config", None) or getattr(self.text, "quantization_config", None)
        self.ready_quantized: dict[str, Any] | None = stated
        if stated and settings.quantize:
            raise StartupError(f"{settings.model} is quantised already. Leave out --quantize.")
        self._shapes: dict[tuple[str, str], Shape] = {}

    def arrange(
        self, devices: list[Device], cpu: Device, allotted: Mapping[str, int] | None = None
    ) -> tuple[str, Placement]:
        """The type and the placement for one worker. The caller must check that it fits."""
        settings = self.settings
        budgets = {each.name: budget(each, settings, (allotted or {}).get(each.name)) for each in (*devices, cpu)}
        dtypes: list[str] = [settings.dtype]
        if settings.dtype == "auto":
            quantized = bool(settings.quantize or self.ready_quantized)
            on_one_cpu = [device.name for device in devices] == ["cpu"]
            fusable = type(self.model).__name__.removesuffix("ForCausalLM") in FAMILIES
            fused = fusable and on_one_cpu and not (settings.eager or settings.device_map) and can_build()
            dtypes = auto_dtypes(devices, self.saved_dtype, self.config.model_type, quantized, fused)
        for dtype in dtypes:
            shape = self.shape(dtype, devices[0].kind)
            placement = place(shape, [device.name for device in devices], budgets, settings.device_map)
            spilled = settings.device_map == "auto" and placement.offloaded
            if placement.tokens >= shape.tokens and not spilled:
                break
        return dtype, placement

    def shape(self, dtype: str, kind: str) -> Shape:
        if (dtype, kind) not in self._shapes:
            self._shapes[dtype, kind] = self._measure(getattr(torch, dtype).itemsize, kind)
        return self._shapes[dtype, kind]

    def _measure(self, itemsize: int, kind: str) -> Shape:
        settings, text = self.settings, self.text
        parts = self._parts(itemsize, kind)
        hidden = getattr(text, "hidden_size", 4096)
        rows, step_tokens = step_limits(settings, kind == "cpu", self.task != "generate")
        # A layer's live activations are up to 32 rows a token. A decoder's norms and attention may widen them.
        working = LIBRARIES + step_tokens * hidden * 32 * (4 if self.task == "generate" else itemsize)
        if settings.quantize and kind != "cpu":  # torchao widens an int8 matrix for each product
            working += itemsize * max(each.numel() for each in self.model.parameters())
        token_bytes = sum(part.token_bytes for part in parts)
        if self.task != "generate":
            return Shape(parts, working)
        # Top-p holds about 32 bytes for each logit of a batch, and scoring a prompt 12 for each of its rows.
        sampling = text.vocab_size * max(32 * rows, 12 * MAX_SCORED)
        if kind == "cpu" and itemsize == 4:
            sampling += sum(size for _, size in parts[-1].tied)  # packing gives a tied head a copy of its own
        context = getattr(text, "max_position_embeddings", None) or USEFUL_CONTEXT
        tokens = settings.max_context or min(context, USEFUL_CONTEXT)
        if settings.kv_memory and token_bytes:
            tokens = settings.kv_memory // token_bytes
        return Shape(parts, working, sampling, tokens)

    def _parts(self, itemsize: int, kind: str) -> tuple[Part, ...]:
        found = list(_walk(self.model))
        layers = [name for name, _, layer in found if layer]
        start = next((at for at, (_, _, layer) in enumerate(found) if layer), 0)
        late = {name for name, _, _ in found[:start] if RUNS_LAST.search(name)}
        found.sort(key=lambda each: -1 if RUNS_FIRST.search(each[0]) else each[0] in late or each[0] == "lm_head")

        method = self.settings.quantize
        shrunk = quantize.sizes(self.model, method, kind, itemsize) if method else {}
        holders = Counter(id(each) for _, tensors, _ in found for name, each in tensors.items() if name not in shrunk)
        bits = _bits(self.ready_quantized) if self.ready_quantized else None
        token_bytes = self._token_bytes(layers, itemsize)
        parts = []
        for name, tensors, layer in found:
            own, tied = 0, []
            for path, tensor in tensors.items():
                size = tensor.numel() * (itemsize if tensor.is_meta and tensor.is_floating_point() else tensor.itemsize)
                if bits and layer and tensor.ndim > 1:
                    size = int(tensor.numel() * (bits + 0.5) / 8)  # half a bit a weight for the scales
                if holders[id(tensor)] > 1 and path not in shrunk:
                    tied.append((str(id(tensor)), size))
                else:
                    own += shrunk.get(path, size)
                if id(tensor) in self._untied:  # loading compares the two, so neither can go to disk alone
                    tied.append(("untied", 0))
            learnt = any(isinstance(tensor, nn.Parameter) for tensor in tensors.values())
            parts.append(Part(name, own, layer, token_bytes.get(name, 0), tuple(tied), learnt))
        return tuple(parts)

    def _token_bytes(self, layers: list[str], itemsize: int) -> dict[str, int]:
        """An estimate for planning. The runner sizes the real cache from what the layers do."""
        text = self.text
        heads = getattr(text, "num_attention_heads", None)
        if self.task != "generate" or not layers or not isinstance(heads, int):
            return {}
        stack = layers[-1].rpartition(".")[0]  # the decoder comes after any encoder or vision tower
        decoder = [name for name in layers if name.rpartition(".")[0] == stack]
        kv_heads = getattr(text, "num_key_value_heads", None) or (1 if getattr(text, "multi_query", False) else heads)
        size = 2 * kv_heads * (getattr(text, "head_dim", None) or text.hidden_size // heads) * itemsize
        if latent := getattr(text, "kv_lora_rank", None):
            size = (latent + getattr(text, "qk_rope_head_dim", 0)) * itemsize
        kinds = dict(zip(decoder, getattr(text, "layer_types", None) or [], strict=False))
        sizes = {name: size for name in decoder if not NO_KV.search(kinds.get(name, ""))}
        if self.config.is_encoder_decoder and sizes:  # the encoder's output is kept too
            sizes[next(iter(sizes))] += text.hidden_size * itemsize
        return sizes


def tensors_of(module: nn.Module, prefix: str = "", recurse: bool = True) -> dict[str, Tensor]:
    """Parameters and buffers, with a tied one under each of its names."""
    return dict(chain(module.named_parameters(prefix, recurse, False), module.named_buffers(prefix, recurse, False)))


def _walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, dict[str, Tensor], bool]]:
    """Each part's name, its tensors, and whether it is a layer. Only what holds a list of layers is opened up."""
    for name, tensor in tensors_of(module, path, recurse=False).items():
        yield name, {name: tensor}, False
    is_stack = isinstance(module, nn.ModuleList)
    for key, child in module._modules.items():  # `named_children` would skip a module's second name
        name = f"{path}.{key}" if path else key
        if child is None:
            continue
        if not is_stack and any(isinstance(each, nn.ModuleList) for each in child.modules()):
            yield from _walk(child, name)
        else:
            yield name, tensors_of(child, name), is_stack


def _untie_head(model: Any, folder: Path) -> set[int]:
    """T5's kin are always built tied, and untied on loading if the checkpoint has a head. Returns both tensors' ids."""
    stated, _ = PreTrainedConfig.get_config_dict(folder)
    # When transformers saves such a config again, it moves the first of these to the second.
    has_head = stated.get("tie_word_embeddings") is False or stated.get("scale_decoder_outputs") is False
    if not (has_head and getattr(model.config, "tie_word_embeddings", False)):
        return set()
    if (head := model.get_output_embeddings()) is None:
        return set()
    shared, head.weight = head.weight, nn.Parameter(torch.empty_like(head.weight))
    return {id(shared), id(head.weight)}


def _bits(config: dict[str, Any]) -> float:
    """Bits a weight in a ready-quantised checkpoint. Each method has its own way of saying it."""
    if isinstance(bits := config.get("bits"), int | float):
        return bits
    four = re.search(r'int4|fp4|"load_in_4bit": true|"n(um_)?bits": 4', json.dumps(config, default=str).lower())
    return 4 if four and not config.get("load_in_8bit") else 8
