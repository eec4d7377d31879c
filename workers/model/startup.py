"""From settings to an engine that is ready to serve."""

import hashlib
from typing import Any

import torch
from pydantic import ValidationError

from workers import hub
from workers.app import Service
from workers.engine.cache import PAGE_SIZE, KVCache
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.model import packing
from workers.model.capacity import context_limit, size_cache
from workers.model.loading import load
from workers.model.paged import PagedRunner
from workers.protocol.errors import StartupError
from workers.protocol.messages import Deployment, Handshake
from workers.protocol.settings import Launch, ModelSettings, SamplingDefaults
from workers.tokenizer import describe, load_tokenizer


def start(launch: Launch) -> Service:
    settings = launch.settings
    if launch.cores:
        torch.set_num_threads(min(len(launch.cores), torch.get_num_threads()))
    source = hub.Source(launch.folder, settings.revision)
    loaded = load(source, launch)
    tokenizer = load_tokenizer(source.folder)
    description = describe(tokenizer)
    model = loaded.model
    packing.pack(model)

    runner = PagedRunner(model, loaded.input_device)
    context = context_limit(model.config, settings)
    capacity = size_cache(settings, context, loaded.kv_room, runner.token_bytes(), runner.window)
    runner.allocate(capacity.pages)
    cache = KVCache(capacity.pages, window=runner.window)
    engine = Engine(Scheduler(cache, capacity.max_batch, capacity.step_tokens, loaded.stages), runner)

    stop_ids = _stop_ids(model, tokenizer)
    identity = f"{source.identity} {stop_ids} {description.model_dump_json()}"
    handshake = Handshake(
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
        vocab_size=model.config.get_text_config().vocab_size,
        max_context=capacity.max_context,
        stop_ids=stop_ids,
        sampling=_sampling_defaults(model, settings),
        deployment=Deployment(
            device_map=loaded.device_map,
            dtype=str(loaded.dtype).removeprefix("torch."),
            weight_bytes=loaded.weight_bytes,
            kv_bytes=capacity.kv_bytes,
            kv_tokens=capacity.pages * PAGE_SIZE,
            runner="paged",
            runner_reason="the only runner",
            warnings=[*loaded.warnings, *capacity.warnings],
        ),
    )
    return Service(engine, handshake, tokenizer, description.model_dump_json())


def _stop_ids(model: Any, tokenizer: Any) -> list[int]:
    stated = model.generation_config.eos_token_id
    ids = {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id}
    return sorted(index for index in ids if index is not None and index < model.config.get_text_config().vocab_size)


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
