"""From settings to an engine that is ready to serve."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import torch
from pydantic import ValidationError
from transformers import PreTrainedConfig

from workers.checkpoint.fingerprint import Identity, files_unchanged, identify
from workers.checkpoint.tokenizer import describe, load_tokenizer, warn_of_plain_template
from workers.common.errors import StartupError
from workers.common.ranks import Ranks
from workers.common.settings import ModelSettings, SamplingDefaults
from workers.devices.usage import DeviceMonitor
from workers.engine.disk.folder import claim
from workers.engine.kv_cache import PAGE_SIZE
from workers.engine.loop import warm_up
from workers.engine.service import Service
from workers.model import probe
from workers.model.backends.cpu.build import kernels_name
from workers.model.backends.cpu.linear import packed_bytes
from workers.model.cache import token_bytes
from workers.model.loading import Loaded, load, load_share
from workers.model.loading.draft import check_vocabulary
from workers.model.loading.quantize import stored_bytes
from workers.model.loading.unmap import unmap
from workers.model.runners import kv_dir
from workers.model.runners.adapters import load_adapters
from workers.model.runners.build import Built, build_engine
from workers.model.runners.encoder.build import build_encoder
from workers.model.runners.paged import PagedRunner
from workers.model.runners.split import follow
from workers.model.sampling.grammar import Constraint, Grammars
from workers.protocol.deployment import Share
from workers.protocol.launch import Launch
from workers.protocol.messages import GenerateRequest, Handshake, ImageTokens, VisionInfo


def start(launch: Launch, ranks: Ranks | None = None) -> Service:
    """With `ranks`, this is rank 0, and the others are in `start_follower`."""
    _set_up_torch(launch)
    if launch.settings.kv_dir:
        claim(launch.settings.kv_dir)  # before the long load
    with files_unchanged(launch):
        tokenizer = load_tokenizer(launch)  # first, since its mistakes are quick to find
        check_vocabulary(launch, tokenizer)
        loaded = load_share(launch, ranks) if ranks else load(launch)
        identity = identify(launch, loaded.ranks.size)
        start_task = _start_generator if loaded.task == "generate" else _start_encoder
        service = start_task(loaded, tokenizer, launch, identity)
        unmap(loaded.model)
    return service


def _start_generator(loaded: Loaded, tokenizer: Any, launch: Launch, identity: Identity) -> Service:
    settings = launch.settings
    warn_of_plain_template(tokenizer)
    description = describe(tokenizer, settings)
    model = loaded.model
    vocab_size = model.config.get_text_config().vocab_size
    stop_ids, legacy_stop_ids = _stop_ids(model, tokenizer, launch, vocab_size)
    tokenizer_json = description.model_dump_json()
    fingerprint, legacy = identity.fingerprints(f"{stop_ids} {tokenizer_json}", f"{legacy_stop_ids} {tokenizer_json}")
    subject = _subject_of_checks(loaded, launch, fingerprint)
    checked = subject is not None and launch.checked == subject  # it is waking, and a request waits

    tower_attention = None if loaded.blind_reason else model.config.vision_config._attn_implementation
    built = build_engine(loaded, settings, launch, checked)
    sight = _add_sight(loaded, built, launch, tower_attention)
    capacity = built.capacity
    shares = _shares(loaded, built)
    measured = {
        "placement": shares,
        "weight_bytes": sum(share.weight_bytes for share in shares),
        "kv_bytes": capacity.kv_bytes,
        "kv_tokens": capacity.pages * PAGE_SIZE,
        "kv_dtype": settings.kv_dtype,
        "runner": built.runner,
        "runner_reason": built.reason,
        "stages": built.engine.scheduler.stages,
        "execution": built.paths.execution,
        "execution_reason": "; ".join(built.paths.notes + built.paths.guess_notes) or "plain torch",
        "warmup_tokens_per_second": None if checked else warm_up(built.engine, vocab_size, capacity.max_context),
        "warnings": [*loaded.deployment.warnings, *loaded.kernel_warnings, *built.paths.warnings, *capacity.warnings],
    }
    if settings.kv_dir:
        measured["kv_dir"] = kv_dir.attach(built, settings, identity.current)
    adapters, served = load_adapters(loaded, built, launch, tokenizer)
    handshake = Handshake(
        fingerprint=fingerprint,
        legacy_fingerprint=legacy,
        vocab_size=vocab_size,
        max_context=capacity.max_context,
        stop_ids=stop_ids,
        sampling=_sampling_defaults(model, settings),
        checked=subject if built.checks_can_be_skipped else None,
        continues_prompt=not model.config.is_encoder_decoder,
        deployment=loaded.deployment.model_copy(update=measured),
        adapters=served,
        **sight.handshake,
    )
    forced_first = model.generation_config.forced_bos_token_id if model.config.is_encoder_decoder else None
    grammars = cache(partial(Grammars, description, vocab_size, stop_ids, forced_first))
    if not checked:  # otherwise at the first request that has a grammar
        grammars()

    def constrain(request: GenerateRequest) -> Constraint:
        return grammars().constrain(request)

    usage = DeviceMonitor(launch)
    helpers = usage, constrain, sight.image_tokens, adapters
    return Service(built.engine, handshake, tokenizer, tokenizer_json, *helpers)


def _subject_of_checks(loaded: Loaded, launch: Launch, fingerprint: str) -> str | None:
    """Names all that the start-up checks vouch for and that can change during a sleep. None if they always run."""
    if not launch.settings.idle_timeout or loaded.input_device.type != "cpu":
        return None
    draft = identify(launch.draft).current if launch.draft else None
    kernels = None if launch.settings.eager else kernels_name()  # an upgrade may have changed them, or the compiler
    return hashlib.sha256(f"{fingerprint} {draft} {kernels}".encode()).hexdigest()


class Sight(NamedTuple):
    """Whether a worker takes images."""

    handshake: dict[str, Any]
    image_tokens: Callable[[str], ImageTokens] | None = None


def _add_sight(loaded: Loaded, built: Built, launch: Launch, tower_attention: str | None) -> Sight:
    """A vision model whose images can't be served still serves text, with a warning."""
    if loaded.blind_reason:
        return Sight({"blind_reason": loaded.blind_reason})
    from workers.model.runners.seeing import SeeingRunner  # late, since transformers' processors take a second
    from workers.model.vision.pictures import BadImage
    from workers.model.vision.setup import find_tower

    try:
        if not isinstance(runner := built.engine.runner, PagedRunner):
            raise LookupError("only the paged runner takes them")
        tower = find_tower(loaded.model, loaded.input_device, launch.folder, launch.settings.max_image_tokens)
    except Exception as error:
        reason = f"they failed at start-up ({error if isinstance(error, BadImage) else probe.describe(error)})"
        built.paths.warnings.append(f"Images will be refused, since {reason}.")
        return Sight({"blind_reason": reason})
    loaded.model.set_attn_implementation({"vision_config": tower_attention})  # paging replaced every part's
    built.engine.runner = SeeingRunner(runner.paged, runner.sampler, loaded.stages, tower)
    return Sight(
        {"vision": VisionInfo(placeholder=tower.placeholder, max_images=launch.settings.max_images)}, tower.tokens
    )


def start_follower(launch: Launch, ranks: Ranks) -> Callable[[], NoReturn]:
    """Take each step of start-up that rank 0 takes with the model. Returns the loop that follows it from then on."""
    _set_up_torch(launch)
    loaded = load_share(launch, ranks)
    built = build_engine(loaded, launch.settings)
    _shares(loaded, built)
    assert built.paged is not None  # no other runner is split
    return partial(follow, built.paged, built.capacity.max_batch + built.capacity.step_tokens)


def _set_up_torch(launch: Launch) -> None:
    if launch.cores:
        torch.set_num_threads(min(len(launch.cores), torch.get_num_threads()))
    # On sm_90 SDPA prefers cuDNN, which builds a plan for each new shape. Nearly every step has a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)


def _shares(loaded: Loaded, built: Built) -> list[Share]:
    """What each device holds, now that the engine is built."""
    shares, model = loaded.deployment.placement, loaded.model
    if built.paths.packed and len(shares) == 1:  # packing keeps float32 weights in 16 bits where that loses nothing
        size = packed_bytes(model) + sum(map(stored_bytes, model.parameters()))
        shares = [shares[0].model_copy(update={"weight_bytes": size})]
    if loaded.ranks.size == 1 or built.paged is None:
        return shares
    kv_bytes = built.capacity.pages * PAGE_SIZE * sum(token_bytes(built.paged.layers).values())
    return loaded.ranks.gather("the end of start-up", shares[0].model_copy(update={"kv_bytes": kv_bytes}))


def _start_encoder(loaded: Loaded, tokenizer: Any, launch: Launch, identity: Identity) -> Service:
    built = build_encoder(loaded, tokenizer, launch)
    tokenizer_json = describe(tokenizer, launch.settings).model_dump_json()
    served = f"{loaded.task} {built.identity} {built.info.model_dump_json()} {tokenizer_json}"
    fingerprint, legacy = identity.fingerprints(served)
    unused = ["--kv-dir has no effect on an encoder."] if launch.settings.kv_dir else []
    measured = {
        "runner": "encoder",
        "runner_reason": built.description,
        "warmup_tokens_per_second": built.tokens_per_second,
        "warnings": [*loaded.deployment.warnings, *loaded.kernel_warnings, *unused],
    }
    handshake = Handshake(
        fingerprint=fingerprint,
        legacy_fingerprint=legacy,
        task=loaded.task,
        encoder=built.info,
        vocab_size=loaded.model.config.get_text_config().vocab_size,
        max_context=built.max_context,
        stop_ids=[],
        sampling=SamplingDefaults(),
        deployment=loaded.deployment.model_copy(update=measured),
    )
    return Service(built.engine, handshake, tokenizer, tokenizer_json, DeviceMonitor(launch))


def _stop_ids(model: Any, tokenizer: Any, launch: Launch, vocab_size: int) -> tuple[list[int], list[int]]:
    """Every id that some file says ends an answer, and those that earlier releases found, for their fingerprint.

    Publishers often add a turn's end to only one of the files.
    """

    def known(stated: list[Any]) -> list[int]:
        ids = {index for each in stated for index in (each if isinstance(each, list) else [each])}
        return sorted(index for index in ids if index is not None and 0 <= index < vocab_size)

    settings = launch.settings
    if settings.stop_ids is not None:
        if any(index >= vocab_size for index in settings.stop_ids):
            raise StartupError(f"--stop-ids must be from 0 to {vocab_size - 1} for {settings.model}.")
        return settings.stop_ids, settings.stop_ids
    # The file itself, since a config's class fills in an id of its own, which may be a word to this tokenizer.
    saved, _ = PreTrainedConfig.get_config_dict(launch.folder)
    text = model.config.get_text_config(decoder=True)
    parts = [saved, *(saved.get(name) or {} for name, part in vars(model.config).items() if part is text)]
    usual = [model.generation_config.eos_token_id, tokenizer.eos_token_id]
    others = [getattr(tokenizer, "eot_token_id", None), *(part.get("eos_token_id") for part in parts)]
    return known(usual + others), known(usual)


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
