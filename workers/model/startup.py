"""From settings to an engine that is ready to serve."""

import hashlib
from typing import Any

import torch
from pydantic import ValidationError

from workers.app import Service
from workers.devices.usage import Usage
from workers.engine.cache import PAGE_SIZE
from workers.engine.warmup import warm_up
from workers.model.encoders.build import build_encoder
from workers.model.grammar import Grammars
from workers.model.loading import Loaded, load
from workers.model.loading.quantize import stored_bytes
from workers.model.native.linear import packed_bytes
from workers.model.runners import build_engine
from workers.protocol.errors import StartupError
from workers.protocol.launch import Launch
from workers.protocol.messages import Handshake
from workers.protocol.settings import ModelSettings, SamplingDefaults
from workers.tokenizer import describe, load_tokenizer


def start(launch: Launch) -> Service:
    settings = launch.settings
    if launch.cores:
        torch.set_num_threads(min(len(launch.cores), torch.get_num_threads()))
    tokenizer = load_tokenizer(launch)  # first, since its mistakes are quick to find
    loaded = load(launch)
    if loaded.task != "generate":
        return _start_encoder(loaded, tokenizer, launch)
    description = describe(tokenizer, settings)
    model = loaded.model
    vocab_size = model.config.get_text_config().vocab_size
    stop_ids = _stop_ids(model, tokenizer, settings, vocab_size)

    built = build_engine(loaded, settings)
    capacity = built.capacity
    measured = {
        "kv_bytes": capacity.kv_bytes,
        "kv_tokens": capacity.pages * PAGE_SIZE,
        "runner": built.runner,
        "runner_reason": built.reason,
        "stages": built.engine.scheduler.stages,
        "execution": built.tuning.execution,
        "execution_reason": "; ".join(built.tuning.notes) or "plain torch",
        "warmup_tokens_per_second": warm_up(built.engine, vocab_size, capacity.max_context),
        "warnings": [*loaded.deployment.warnings, *built.tuning.warnings, *capacity.warnings],
    }
    if built.tuning.native and len(shares := loaded.deployment.placement) == 1:
        # Packing keeps float32 weights in 16 bits where that loses nothing.
        size = packed_bytes(model) + sum(map(stored_bytes, model.parameters()))
        measured |= {"weight_bytes": size, "placement": [shares[0].model_copy(update={"weight_bytes": size})]}
    tokenizer_json = description.model_dump_json()
    handshake = Handshake(
        fingerprint=hashlib.sha256(f"{loaded.identity} {stop_ids} {tokenizer_json}".encode()).hexdigest()[:16],
        vocab_size=vocab_size,
        max_context=capacity.max_context,
        stop_ids=stop_ids,
        sampling=_sampling_defaults(model, settings),
        continues_prompt=not model.config.is_encoder_decoder,
        deployment=loaded.deployment.model_copy(update=measured),
    )
    forced_first = model.generation_config.forced_bos_token_id if model.config.is_encoder_decoder else None
    grammars = Grammars(description, vocab_size, stop_ids, forced_first)
    return Service(built.engine, handshake, tokenizer, tokenizer_json, Usage(launch), grammars.constrain)


def _start_encoder(loaded: Loaded, tokenizer: Any, launch: Launch) -> Service:
    built = build_encoder(loaded, tokenizer, launch)
    tokenizer_json = describe(tokenizer, launch.settings).model_dump_json()
    identity = f"{loaded.identity} {loaded.task} {built.identity} {built.info.model_dump_json()} {tokenizer_json}"
    measured = {
        "runner": "encoder",
        "runner_reason": built.description,
        "warmup_tokens_per_second": built.tokens_per_second,
    }
    handshake = Handshake(
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
        task=loaded.task,
        encoder=built.info,
        vocab_size=loaded.model.config.get_text_config().vocab_size,
        max_context=built.max_context,
        stop_ids=[],
        sampling=SamplingDefaults(),
        deployment=loaded.deployment.model_copy(update=measured),
    )
    return Service(built.engine, handshake, tokenizer, tokenizer_json, Usage(launch))


def _stop_ids(model: Any, tokenizer: Any, settings: ModelSettings, vocab_size: int) -> list[int]:
    if settings.stop_ids is not None:
        if any(index >= vocab_size for index in settings.stop_ids):
            raise StartupError(f"--stop-ids must be from 0 to {vocab_size - 1} for {settings.model}.")
        return settings.stop_ids
    stated = model.generation_config.eos_token_id
    ids = {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id}
    return sorted(index for index in ids if index is not None and 0 <= index < vocab_size)


def _sampling_defaults(model: Any, settings: ModelSettings) -> SamplingDefaults:
    """The server's own, then those that the model's generation_config.json states."""
    stated = model.generation_config.to_diff_dict()
    values = {name: stated[name] for name in SamplingDefaults.model_fields if name in stated}
    if stated.get("do_sample") is False:
        values["temperature"] = 0
    try:
        return SamplingDefaults(**values | settings.sampling.model_dump(exclude_none=True))
    except ValidationError as error:
        name = error.errors()[0]["loc"][0]
        raise StartupError(f"The model's default {name} is out of range. Override it with --sampling.") from None
