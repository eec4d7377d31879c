"""The generation options that dialects share, and how they become a Generation."""

import hashlib
import re
import secrets
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Field, field_validator

from gateway.api.http import Body, Call
from gateway.api.structured import StructuredOptions
from gateway.api.unsupported import Unsupported
from gateway.errors import ApiError, context_exceeded
from gateway.fleet.fleet import Model
from gateway.generation import Generation
from gateway.text.answer import Answer, Echo
from gateway.text.decoding import Decoder
from gateway.text.turns.layout import Layout
from gateway.text.turns.parsed_answer import ParsedAnswer
from workers.protocol.messages import GenerateRequest, Sampling
from workers.protocol.settings import SamplingFields

MAX_ANSWERS = 2048  # prompts times `n`
_INTEGER = re.compile("-?[0-9]{1,18}")  # `int` also takes "4_2", and other scripts' digits


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Sampled(SamplingFields, Body):
    """The fields that mean the same in every dialect."""

    model: str | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)


class Options(Sampled, StructuredOptions, Unsupported):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    stop: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=64)
    stop_token_ids: list[int] = Field([], max_length=256)
    ignore_eos: bool = False
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=4096)
    prompt_cache_key: str | None = None
    cache_salt: str = Field("", max_length=1024)
    user: Any = None  # accepted, with no effect

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        stops = [value] if isinstance(value, str) else value
        return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops

    @property
    def length_field(self) -> str:
        """The field that limits an answer's length."""
        return "max_tokens"


def prepare(
    call: Call,
    model: Model,
    options: Options,
    prompts: list[list[int]],
    *,
    param: str,
    logprobs: int | None,
    default_max_tokens: int | None = None,
    continues_text: bool = False,
    echoes: list[Echo] | None = None,
    grammar: str | None = None,
    layout: Layout | None = None,
) -> Generation:
    """Check all that can be refused, so that no error has to follow a 200. `param` is the prompt's field."""
    if len(prompts) * options.n > MAX_ANSWERS:
        raise ApiError(f"A request may have at most {MAX_ANSWERS} choices in all. Split it.", param)
    vocabulary, key = model.tokenizer.vocabulary, call.caller.key
    formatted = grammar is not None and (layout is None or layout.text == "format")
    stop_ids = _stop_ids(model, options, layout, formatted)
    stops = [] if formatted else options.stop  # they name special tokens, whose spelling a valid answer may hold
    sampling = _sampling(model, options)
    # Added to the key's own, so that no client can reach another key's cache.
    salt = key.cache_salt + (hashlib.sha256(options.cache_salt.encode()).hexdigest() if options.cache_salt else "")
    answers: list[Answer] = []
    for number, prompt in enumerate(prompts):
        echo = echoes[number] if echoes else None
        if not prompt:
            raise ApiError("The prompt is empty. Send at least one token.", param)
        max_tokens = _max_tokens(model, options, len(prompt), default_max_tokens, param)
        _check_ids(model, prompt, param)
        request = GenerateRequest(
            prompt=prompt,
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            stop_ids=stop_ids,
            sampling=sampling,
            logprobs=logprobs,
            score_prompt=echo is not None and logprobs is not None,
            fingerprint=model.handshake.fingerprint,
            grammar=grammar,
            tenant=key.name,
            weight=key.weight,
            cache_salt=salt,
        )
        follows_text = continues_text and not vocabulary.special.issuperset(prompt)
        for choice in range(options.n):
            own = request.model_copy(update={"choice": choice}) if choice else request
            decoder = Decoder(vocabulary, follows_text)
            if layout is None or layout.plain:
                answers.append(Answer(len(answers), own, decoder, stops, echo))
            else:
                answers.append(ParsedAnswer(len(answers), own, decoder, stops, layout))
    return Generation(call.services, call.caller, model, answers, options.prompt_cache_key)


def _stop_ids(model: Model, options: Options, layout: Layout | None, formatted: bool) -> list[int]:
    _check_ids(model, options.stop_token_ids, "stop_token_ids")
    vocabulary = model.tokenizer.vocabulary
    own = model.handshake.stop_ids + (layout.style.stop_ids if layout and layout.tools else [])
    # A special token leaves no text to match, so a stop string that spells one stops at its id.
    spelt = [vocabulary.special_by_text[stop] for stop in options.stop if stop in vocabulary.special_by_text]
    if formatted or (layout and layout.tools):
        # A stop id is barred until the answer is whole, so it can't be one that the answer is written with.
        spare = vocabulary.special.difference(layout.style.marks if layout else ()).union(own)
        harmful = {
            "stop": not spare.issuperset(spelt) or (formatted and len(spelt) < len(options.stop)),
            "stop_token_ids": not spare.issuperset(options.stop_token_ids),
        }
        if param := next((param for param in harmful if harmful[param]), None):
            message = f"`{param}` could cut short {'the structured answer' if formatted else 'a call'}, which ends"
            raise ApiError(f"{message} by itself. Leave it out, or name only tokens that end a turn.", param)
    return options.stop_token_ids + spelt + ([] if options.ignore_eos else own)


def _sampling(model: Model, options: Options) -> Sampling:
    values = model.handshake.sampling.model_dump(exclude_none=True)
    values |= {name: value for name in SamplingFields.model_fields if (value := getattr(options, name)) is not None}
    if not all(map(_INTEGER.fullmatch, options.logit_bias)):
        raise ApiError('The keys of `logit_bias` must be token ids, like "42".', "logit_bias")
    bias = {int(key): value for key, value in options.logit_bias.items()}
    _check_ids(model, bias, "logit_bias")
    # The seed is always chosen here, so that another worker can go on with the same answer.
    return Sampling(**values, logit_bias=bias, seed=secrets.randbits(63) if options.seed is None else options.seed)


def _max_tokens(model: Model, options: Options, length: int, default: int | None, param: str) -> int:
    room = model.max_context - length
    wanted: int | None = getattr(options, options.length_field)
    if room < (0 if wanted == 0 else 1):
        detail = f"the prompt has {length} tokens, which leaves no room for an answer. Shorten it."
        raise context_exceeded(model.max_context, detail, param)
    if wanted is None:
        wanted = room if default is None else min(room, max(default, options.min_tokens))
    if wanted > room:
        detail = (
            f"you requested {length + wanted} tokens ({length} in the prompt, {wanted} for the answer). "
            f"Shorten the prompt or lower `{options.length_field}`."
        )
        raise context_exceeded(model.max_context, detail, param)
    if options.min_tokens > wanted:
        raise ApiError(f"`min_tokens` is more than the {wanted} tokens that the answer may have.", "min_tokens")
    return wanted


def _check_ids(model: Model, ids: Collection[int], param: str) -> None:
    size = model.handshake.vocab_size
    if ids and not 0 <= min(ids) <= max(ids) < size:
        bad = min(ids) if min(ids) < 0 else max(ids)
        raise ApiError(f"`{param}` has the token id {bad}, but this model's ids are 0 to {size - 1}.", param)
