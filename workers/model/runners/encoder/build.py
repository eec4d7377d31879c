"""Builds an encoder's engine, warms it up, and learns what the gateway must know about it."""

import hashlib
import time
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import normalizers
from torch import nn

from workers.checkpoint.recipe import Recipe, read_recipe, unsupported
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.engine.encoder import Batcher, EncoderEngine
from workers.model.capacity import checked_context, step_limits
from workers.model.loading import Loaded
from workers.model.runners.encoder.pooling import Pooler
from workers.model.runners.encoder.runner import NOT_FINITE, EncoderRunner
from workers.protocol.launch import Launch
from workers.protocol.messages import Activation, EncoderInfo, Frame, Input

UNSTATED_CONTEXT = 512
NO_LIMIT = 10**9  # a tokenizer that states no limit says 1e30
SAMPLE = "Baton reads this sentence before it reads any of yours. "


@dataclass(frozen=True)
class BuiltEncoder:
    """An encoder's engine, and what the gateway must know of it."""

    engine: EncoderEngine
    info: EncoderInfo
    max_context: int
    identity: str  # covers the pooling and the layers after it, which live outside the model's own weights
    description: str
    tokens_per_second: float


def build_encoder(loaded: Loaded, tokenizer: Any, launch: Launch) -> BuiltEncoder:
    """The engine, warmed up. This may change the tokenizer, so describe that afterwards."""
    model, task, settings = loaded.model, loaded.task, launch.settings
    config = model.config
    recipe = read_recipe(launch.folder, task)
    if task == "tag" and not tokenizer.is_fast:
        raise StartupError("A tagger needs offsets, which a Python-only tokenizer lacks. Name another --tokenizer.")
    if recipe.lower_case:
        _lower_case(tokenizer)
    frame = _frame(tokenizer, ["a", "b"] if task == "rerank" else ["a"], settings.bos_id)
    context = _context(model, tokenizer, recipe, settings)
    if context < len(frame.ids):
        raise StartupError(f"--max-context must be at least {len(frame.ids)}, to leave room beside special tokens.")

    pooler = Pooler(recipe, config) if task == "embed" else None
    runner = EncoderRunner(model, task, loaded.input_device, pooler, _pad_id(config, settings))
    words = tokenizer.encode(SAMPLE, add_special_tokens=False) * 8
    room = min(64, context - frame.size) // (len(frame.ids) - frame.size)
    short, long = (frame.fill(words[:count], words[:count]) for count in (max(1, room // 4), room))
    width, pads, speed = _warm_up(runner, short, long)

    on_cpu = loaded.input_device.type == "cpu"
    max_batch, step_tokens = step_limits(settings, on_cpu, encoder=True)
    batcher = Batcher(max_batch, step_tokens, step_tokens // 8 if pads else 0)
    labels = [] if pooler else [str(config.id2label[index]) for index in range(width)]
    info = EncoderInfo(frame=frame, prompt=recipe.prompt, width=width, labels=labels, activation=_activation(config))
    description = f"{task}: {pooler.description}, {width} dimensions" if pooler else f"{task}: {width}-label head"
    if not pads:
        description += "; padding changes its output, so only inputs of one length share a step"
    return BuiltEncoder(EncoderEngine(batcher, runner), info, context, _identity(pooler), description, speed)


def _warm_up(runner: EncoderRunner, short: Input, long: Input) -> tuple[int, bool, float]:
    """Returns the output's width, whether padding is harmless (to FNet and XLNet it isn't), and tokens a second."""
    alone = runner.forward([short])[0].cpu()
    if not alone.isfinite().all():
        raise StartupError(f"The warm-up failed. {NOT_FINITE}")
    began = time.perf_counter()
    padded = runner.forward([short, long])[0, : len(alone)].cpu()
    speed = 2 * len(long.ids) / (time.perf_counter() - began)
    tolerance = max(1e-3, 8 * torch.finfo(runner.model.dtype).eps)
    return alone.shape[-1], bool((padded - alone).norm() <= tolerance * alone.norm().clamp(min=1)), speed


def position_limit(model: Any, settings: ModelSettings) -> int:
    """The most tokens that an input may have. It refuses too long a --max-context, and needs no weights."""
    positions: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from just past the pad id, so 514 of them hold 512 tokens.
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            positions = module.num_embeddings - module.padding_idx - 1
            break
    return checked_context(model.config, settings, positions) if positions > 0 else NO_LIMIT


def _context(model: Any, tokenizer: Any, recipe: Recipe, settings: ModelSettings) -> int:
    most = position_limit(model, settings)
    limit = int(min(most, settings.max_context or recipe.max_length or tokenizer.model_max_length))
    return limit if limit < NO_LIMIT else UNSTATED_CONTEXT


def _frame(tokenizer: Any, texts: list[str], bos_id: int | None) -> Frame:
    """Watch what the tokenizer puts around a text or a pair."""
    encoded = tokenizer(*texts)
    ids, types = list(encoded["input_ids"]), list(encoded.get("token_type_ids", []))
    for slot, text in zip((Frame.FIRST, Frame.SECOND), texts, strict=False):
        plain = tokenizer.encode(text, add_special_tokens=False)
        at = next(at for at in range(len(ids)) if ids[at : at + len(plain)] == plain)
        ids[at : at + len(plain)] = [slot]
        del types[at + 1 : at + len(plain)]
    if bos_id is not None:
        at = ids.index(Frame.FIRST)
        ids, types = [bos_id, *ids[at:]], types[:1] + types[at:]
    return Frame(ids=ids, types=types)


def _pad_id(config: Any, settings: ModelSettings) -> int | None:
    text = config.get_text_config()
    if settings.pad_id is not None and settings.pad_id >= text.vocab_size:
        raise StartupError(f"--pad-id must be from 0 to {text.vocab_size - 1} for {settings.model}.")
    pad_id = getattr(text, "pad_token_id", None) if settings.pad_id is None else settings.pad_id
    return pad_id if pad_id is not None and 0 <= pad_id < text.vocab_size else None


def _lower_case(tokenizer: Any) -> None:
    if not tokenizer.is_fast:
        raise unsupported("do_lower_case with a Python-only tokenizer")
    backend = tokenizer.backend_tokenizer
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])


def _activation(config: Any) -> Activation:
    """As in transformers' text-classification pipeline."""
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def _identity(pooler: Pooler | None) -> str:
    if pooler is None:
        return ""
    digest = hashlib.sha256(pooler.description.encode())
    for weight in pooler.parameters():
        digest.update(weight.detach().cpu().numpy().tobytes())
    return digest.hexdigest()
