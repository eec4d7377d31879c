"""A model without its weights: enough to size it, choose its type and place it, from the config alone."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from workers.checkpoint import quantization, remote_code
from workers.checkpoint.quantized import Unsupported
from workers.checkpoint.weight_files import checkpoint_files
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings, Task
from workers.devices.budget import budget
from workers.devices.dtypes import auto_dtypes
from workers.devices.inventory import Device
from workers.devices.placement import ModelPart, ModelShape, Placement, place, place_ranks, within
from workers.engine.scheduler import MAX_SCORED
from workers.model import cache, traits
from workers.model.backends.cpu.build import can_build
from workers.model.capacity import TOWER_BYTES, context_limit, refuse_without_pages, step_limits
from workers.model.decoder import looks_fusable
from workers.model.loading import adapters, contents, guesses, hub_kernels, quantize
from workers.model.loading.split import NotSplittable, RankPlan, plan_rank
from workers.model.loading.tasks import auto_class, detect_task, has_tower
from workers.protocol.messages import TEXT_ONLY

LIBRARIES = 512 * 2**20  # what torch and its workspaces take on a device before any activation
USEFUL_CONTEXT = 8192  # with less KV than this, another GPU or a smaller type is worth its cost
RUNS_FIRST = re.compile(r"rotary|rope|per_layer|altup_proj")  # declared after the layers, but run before them
RUNS_LAST = re.compile(r"final_layer_norm|project_out")  # and the reverse, in OPT and its kin


class Skeleton:
    """A model built on the meta device, with its config, its task and the options to load it with."""

    def __init__(
        self, settings: ModelSettings, folder: Path, adapter: Path | None = None, draft: "Skeleton | None" = None
    ) -> None:
        self.settings, self.folder, self.draft = settings, folder, draft
        trust = settings.trust_remote_code
        try:
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
            self.saved_dtype = str(self.config.dtype).removeprefix("torch.")  # before `from_config` overwrites it
            self.task = detect_task(self.config, folder, settings)
            whole = adapters.is_for_whole_model(adapter) if adapter else None
            self.blind_reason = _blind_reason(self.task, self.config, folder, settings, whole)
            with_tower = self.blind_reason is None or bool(whole and self.blind_reason != TEXT_ONLY)
            self.auto_class = auto_class(self.task, self.config, sees=with_tower)
            stated = getattr(self.config, "quantization_config", None)
            stated = stated or getattr(self.config.get_text_config(decoder=True), "quantization_config", None)
            stated = stated or quantization.stated(settings.model, folder)
            self.kernel_warnings = hub_kernels.gate(settings.model, allowed=trust)
            self.options: dict[str, Any] = {"trust_remote_code": trust}
            if self.config._attn_implementation not in (None, "eager", "sdpa"):
                self.options["attn_implementation"] = None  # FlashAttention, say, which would come from the hub
            # Initialising tensors that have no values takes most of the time. Remote code may use what it returns.
            with init_empty_weights(), nullcontext() if trust else no_init_weights():
                self.model = self.auto_class.from_config(self.config, dtype=torch.float32, **self.options)
            self.model.tie_weights()
            self._untied = _untie_head(self.model, folder)
        except StartupError:
            raise
        except Exception as error:
            fallback = f"{settings.model} is not a model that transformers can load: {error}"
            raise StartupError(remote_code.explain(error, settings, folder) or fallback) from error
        self.warnings = _lost_rope_base(self.config, folder)
        if self.blind_reason not in (None, TEXT_ONLY) and settings.max_images:
            self.warnings.append(f"Images will be refused, since {self.blind_reason}.")
        self.text = self.config.get_text_config(decoder=True)
        self.ready_quantized: dict[str, Any] | None = stated
        if stated and settings.quantize:
            raise StartupError(f"{settings.model} is quantised already. Leave out --quantize.")
        self._entries = contents.find(settings.model, folder, self.model, stated)
        self.contents: contents.Contents | None = None  # of a checkpoint that Baton reads itself
        self._sort_out("an adapter is merged into them. --lora keeps them packed" if adapter else None)
        if stated and not self.contents:  # transformers' quantiser may need them
            self.kernel_warnings = hub_kernels.gate(settings.model, allowed=True)
        self.lora_bytes = 0  # what `arrange` keeps free for adapters
        self._shapes: dict[tuple[str, str], ModelShape] = {}
        if obstacle := self.paged_obstacle():
            refuse_without_pages(settings, obstacle, self.task == "generate")
        if draft:
            guesses.check_draft(self, draft)

    def _sort_out(self, why_widened: str | None) -> None:
        self._widened = bool(why_widened and self.ready_quantized)
        if self._entries is not None:
            self.contents = contents.sort_out(self._entries, self.model, self._widened)
            self.warnings += self.contents.warnings
            if self._widened:
                self.warnings.append(f"Its quantised weights are widened as they load, since {why_widened}.")

    def paged_obstacle(self) -> str | None:
        """Why the paged runner won't take it, as far as the config tells. Start-up's probe may find more."""
        if self.task != "generate":
            return "it generates no text"
        if self.settings.runner == "per-sequence":
            return "--runner asks for the other"
        if self.settings.runner == "auto" and self.model.is_remote_code():
            return "it is remote code"
        return traits.paged_obstacle(self.config, context_limit(self.config, self.settings))

    def arrange(
        self, devices: list[Device], cpu: Device, allotted: Mapping[str, int] | None = None
    ) -> tuple[str, Placement]:
        """The type and the placement for one worker. The caller must check that it fits."""
        settings = self.settings
        budgets = {each.name: budget(each, settings, (allotted or {}).get(each.name)) for each in (*devices, cpu)}
        names = [device.name for device in devices]
        for name in names:  # adapters lie with the layers
            budgets[name] -= self.lora_bytes // len(names)
        plans = self.split(len(devices)) if settings.split == "tensor" else []
        dtypes: list[str] = [settings.dtype]
        if settings.dtype == "auto":
            quantized = bool(settings.quantize or self.ready_quantized)
            on_one_cpu = names == ["cpu"]
            fusable = looks_fusable(self.model)
            fused = fusable and on_one_cpu and not (settings.eager or settings.device_map) and can_build()
            dtypes = auto_dtypes(devices, self.saved_dtype, self.config.model_type, quantized, fused)
        for dtype in dtypes:
            shape = self.shape(dtype, devices[0].kind)
            if not self.draft and len(devices) > 1:  # a split model's head is not used
                shape = replace(shape, guesser=None)
            if plans:
                shares = [self._measure(getattr(torch, dtype), devices[0].kind, plan) for plan in plans]
                shares[0] = replace(shares[0], guesser=shape.guesser)
                placement = place_ranks(shares, names, budgets)
            else:
                placement = place(shape, names, budgets, settings.device_map)
            spilled = settings.device_map == "auto" and placement.offloaded
            if placement.tokens >= shape.tokens and not spilled:
                break
        if self.contents and self.contents.packed and "disk" in placement.places.values():
            self._sort_out("some modules are on disk")
            self._shapes.clear()
            return self.arrange(devices, cpu, allotted)
        if self.draft and placement.offloaded:
            raise StartupError("--draft can't be used with an offloaded model. Leave out --draft or --device-map.")
        return dtype, placement

    def split(self, size: int) -> list[RankPlan]:
        """Each rank's share under --split tensor."""
        if obstacle := self.split_obstacle(size):
            raise StartupError(
                f"{self.settings.model} can't be split by tensor over {size} devices: {obstacle}. Use --split layers."
            )
        return [plan_rank(self.model, rank, size) for rank in range(size)]

    def split_obstacle(self, size: int) -> str | None:
        if self.task != "generate":
            return "it generates no text"
        if self.ready_quantized and self._stored_sizes() is None:
            return "its checkpoint is quantised in a form that only transformers reads"
        if self.model.is_remote_code():
            return "it is remote code"
        if obstacle := traits.paged_obstacle(self.config, context_limit(self.config, self.settings)):
            return f"that needs the paged runner, and {obstacle}"
        if traits.is_hybrid(self.config):
            return "it has recurrent layers"
        try:
            for rank in range(size if self.contents else 1):
                plan = plan_rank(self.model, rank, size)
                if self.contents:
                    self.contents.share(plan)
        except NotSplittable as reason:
            return str(reason)
        except Unsupported as kind:
            return f"its checkpoint has {kind}"
        return None

    def _stored_sizes(self) -> dict[str, int] | None:
        """The bytes of each weight that stays as its checkpoint has it. None if only transformers can read those."""
        if self.contents:
            return self.contents.sizes()
        if not self.ready_quantized or any(map(Path.exists, checkpoint_files(self.folder))):
            return None
        sizes = contents.guess_sizes(self.model, self.ready_quantized)
        return {} if sizes and self._widened else sizes

    def shape(self, dtype: str, kind: str) -> ModelShape:
        if (dtype, kind) not in self._shapes:
            self._shapes[dtype, kind] = self._measure(getattr(torch, dtype), kind)
        return self._shapes[dtype, kind]

    def _measure(self, dtype: torch.dtype, kind: str, plan: RankPlan | None = None) -> ModelShape:
        settings, text, itemsize = self.settings, self.text, dtype.itemsize
        parts = self._parts(dtype, kind, plan)
        hidden = getattr(text, "hidden_size", 4096)
        rows, step_tokens = step_limits(settings, kind == "cpu", self.task != "generate")
        # A layer's live activations are up to 32 rows a token. A decoder's norms and attention may widen them.
        working = LIBRARIES + step_tokens * hidden * 32 * (4 if self.task == "generate" else itemsize)
        if settings.quantize and kind != "cpu":  # torchao widens an int8 matrix for each product
            working += itemsize * max(each.numel() for each in self.model.parameters())
        working += TOWER_BYTES * (self.blind_reason is None)
        token_bytes = sum(part.token_bytes for part in parts)
        if self.task != "generate":
            return ModelShape(parts, working)
        # Top-p holds about 32 bytes for each logit of a batch, and scoring a prompt 12 for each of its rows.
        sampling = text.vocab_size * max(32 * rows, 12 * MAX_SCORED)
        if kind == "cpu" and itemsize == 4:
            sampling += sum(size for _, size in parts[-1].tied)  # packing gives a tied head a copy of its own
        context = getattr(text, "max_position_embeddings", None) or USEFUL_CONTEXT
        tokens = settings.max_context or min(traits.rope_reach(self.config, context)[0], USEFUL_CONTEXT)
        guesser = None if plan else guesses.guesser_part(self, dtype, kind)
        if settings.kv_memory and token_bytes and not plan:
            tokens = settings.kv_memory // (token_bytes + (guesser.token_bytes if guesser else 0))
        return ModelShape(parts, working, sampling, tokens, guesser)

    def _parts(self, dtype: torch.dtype, kind: str, plan: RankPlan | None) -> tuple[ModelPart, ...]:
        found, itemsize = list(_walk(self.model)), dtype.itemsize
        layers = [name for name, _, layer in found if layer]
        start = next((at for at, (_, _, layer) in enumerate(found) if layer), 0)
        late = {name for name, _, _ in found[:start] if RUNS_LAST.search(name)}
        found.sort(key=lambda each: -1 if RUNS_FIRST.search(each[0]) else each[0] in late or each[0] == "lm_head")

        method = self.settings.quantize
        shrunk = quantize.sizes(self.model, method, kind, itemsize) if method else {}
        holders = Counter(id(each) for _, tensors, _ in found for name, each in tensors.items() if name not in shrunk)
        sizes = self._stored_sizes()
        bits = _bits(self.ready_quantized) if self.ready_quantized and sizes is None else None
        stored = {id(self.model.get_parameter(name)): size for name, size in (sizes or {}).items()}
        token_bytes = self._token_bytes(layers, dtype)
        for name, heads in plan.heads.items() if plan else ():
            for stacked in [each for each in token_bytes if within(name, each)]:
                token_bytes[stacked] = round(token_bytes[stacked] * heads.kv_share)
        parts = []
        for name, tensors, layer in found:
            own, tied = 0, []
            for path, tensor in tensors.items():
                size = tensor.numel() * (itemsize if tensor.is_meta and tensor.is_floating_point() else tensor.itemsize)
                if bits and layer and tensor.ndim > 1:
                    size = int(tensor.numel() * (bits + 0.5) / 8)  # half a bit a weight for the scales
                size = shrunk.get(path, stored.get(id(tensor), size))
                if plan and path in plan.cuts:
                    size = round(size * plan.cuts[path].share(tensor))
                if holders[id(tensor)] > 1 and path not in shrunk:
                    tied.append((str(id(tensor)), size))
                else:
                    own += size
                if id(tensor) in self._untied:  # loading compares the two, so neither can go to disk alone
                    tied.append(("untied", 0))
            learnt = any(isinstance(tensor, nn.Parameter) for tensor in tensors.values())
            parts.append(ModelPart(name, own, layer, token_bytes.get(name, 0), tuple(tied), learnt))
        return tuple(parts)

    def _token_bytes(self, layers: list[str], dtype: torch.dtype) -> dict[str, int]:
        if self.task != "generate" or not layers:
            return {}
        # The decoder comes after any encoder or vision tower, and perhaps before a list of projections.
        stacks = Counter(name.rpartition(".")[0] for name in layers)
        stated = 0 if self.config.is_encoder_decoder else getattr(self.text, "num_hidden_layers", 0)
        stack = max(reversed(stacks), key=lambda each: stacks[each] == stated)
        decoder = [name for name in layers if name.rpartition(".")[0] == stack]
        caches = cache.from_config(self.text, max(stated, len(decoder)), dtype)  # a layer may attend more than once
        sizes: Counter[str] = Counter()
        for index, each in enumerate(cache.stored_as(caches, self.settings.kv_dtype)):
            sizes += Counter({decoder[index * len(decoder) // len(caches)]: each.token_bytes})  # which drops a 0
        if self.config.is_encoder_decoder and sizes:  # the encoder's output is kept too
            sizes[next(iter(sizes))] += self.text.hidden_size * dtype.itemsize
        return sizes


def _blind_reason(task: Task, config: Any, folder: Path, settings: ModelSettings, whole: bool | None) -> str | None:
    """`whole` says if an adapter was trained with the tower in place. Without an adapter it is None."""
    if task != "generate" or not has_tower(config, folder):
        return TEXT_ONLY
    if not settings.max_images:
        return "--max-images is 0"
    if settings.split == "tensor":
        return "it is split by tensor"
    # Such a model, as Qwen3.5 is, has other names for its modules when it is loaded with its tower.
    text_alone = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type, "").endswith("ForCausalLM")
    if text_alone and whole is False:
        return "its adapter was made for its text model alone"
    if text_alone and not whole and isinstance(settings.device_map, dict):
        return "with --device-map only its text model is loaded"
    return None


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


def _lost_rope_base(config: Any, folder: Path) -> list[str]:
    """A `rope_scaling` that is added beside `rope_parameters` replaces them all, the base included."""
    stated, _ = PreTrainedConfig.get_config_dict(folder)
    base = (stated.get("rope_parameters") or {}).get("rope_theta")
    used = traits.rope_kinds(config)[0].get("rope_theta")
    if not (stated.get("rope_scaling") and base and used) or used == base:
        return []
    return [
        f"config.json's `rope_scaling` overrides its `rope_parameters`, so `rope_theta` is {used:g} instead of "
        f"{base:g}. Move the scaling into `rope_parameters`."
    ]


def _bits(config: dict[str, Any]) -> float:
    """Bits a weight in a ready-quantised checkpoint. Each method has its own way of saying it."""
    if isinstance(bits := config.get("bits"), int | float):
        return bits
    four = re.search(r'int4|fp4|"load_in_4bit": true|"n(um_)?bits": 4', json.dumps(config, default=str).lower())
    return 4 if four and not config.get("load_in_8bit") else 8
