"""The options that OpenAI's chat and text completions share, with vLLM's additions, and their plain form."""

import re
from typing import Annotated, Any, Literal

import orjson
from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from gateway.api.body import Body, refused
from gateway.errors import ApiError
from gateway.requests.params import GenerationParams, OutputConstraint
from workers.common.settings import SamplingFields

ANY_OBJECT = {"type": "object"}
_INTEGER = re.compile("-?[0-9]{1,18}")  # `int` also takes "4_2", and other scripts' digits


class JsonSchema(Body):
    schema_: dict[str, Any] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is enforced either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    json_: Any = Field(None, alias="json")  # a schema, or its text
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = None
    disable_any_whitespace: bool = True  # whitespace is never free


class StructuredOptions(Body):
    """The fields that ask for structured output: OpenAI's `response_format`, and vLLM's `structured_outputs`."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    # vLLM's older names.
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, min_length=1)
    guided_grammar: str | None = None
    guided_whitespace_pattern: Any = None
    guided_decoding_backend: Annotated[Any, refused("the only back end is llguidance", "auto", "guidance")] = None
    structural_tag: Any = None

    @field_validator("guided_whitespace_pattern", "structural_tag")
    @classmethod
    def _needs_a_grammar(cls, value: Any) -> Any:
        raise ValueError("it is not supported; write a `grammar` in `structured_outputs` instead")

    def constraint(self) -> OutputConstraint | None:
        """What the answer must match, if anything."""
        if not (asked := _asked(self)):
            return None
        (param, kind, source), *others = asked
        if others:
            raise ApiError(f"`{param}` and `{others[0].param}` both constrain the answer. Send only one.", param)
        return OutputConstraint(param, kind, _schema(source, param) if kind == "json" else source)


def _asked(body: StructuredOptions) -> list[OutputConstraint]:
    form = body.response_format or ResponseFormat(type="text")
    if form.type == "json_schema" and form.json_schema is None:
        param = "response_format.json_schema"
        raise ApiError(f"`{param}` is required.", param, code="missing_required_parameter")
    if "schema" in (form.model_extra or ()) or (form.json_schema and form.type != "json_schema"):
        shape = '{"type": "json_schema", "json_schema": {"schema": ...}}'
        raise ApiError(f"With a schema, `response_format` must look like {shape}.", "response_format")
    schema = form.json_schema.schema_ if form.json_schema else None
    outputs = body.structured_outputs or StructuredOutputs.model_construct()
    for name, value in (outputs.model_extra or {}).items():
        if value is not False:
            param = f"structured_outputs.{name[:64]}"
            raise ApiError(f"`{param}` is not supported. Use json, json_object, regex, choice or grammar.", param)
    fields: list[tuple[str, Any, Any]] = [
        ("response_format", "json", ANY_OBJECT if form.type == "json_object" else None),
        ("response_format.json_schema.schema", "json", schema),
        ("structured_outputs.json_object", "json", ANY_OBJECT if outputs.json_object else None),
        ("structured_outputs.json", "json", outputs.json_),
        ("structured_outputs.regex", "regex", outputs.regex),
        ("structured_outputs.choice", "choice", outputs.choice),
        ("structured_outputs.grammar", "grammar", outputs.grammar),
        ("guided_json", "json", body.guided_json),
        ("guided_regex", "regex", body.guided_regex),
        ("guided_choice", "choice", body.guided_choice),
        ("guided_grammar", "grammar", body.guided_grammar),
    ]
    return [OutputConstraint(*field) for field in fields if field[2] is not None]


def _schema(schema: Any, param: str) -> dict[str, Any]:
    try:
        schema = orjson.loads(schema) if isinstance(schema, str) else schema
    except orjson.JSONDecodeError as error:
        raise ApiError(f"`{param}` is not valid JSON: {error}.", param) from None
    if not isinstance(schema, dict):
        raise ApiError(f"`{param}` must be a JSON Schema: an object, or the text of one.", param)
    return schema


def _asks_for_nothing(value: Any, info: ValidationInfo) -> Any:
    if value not in (Unsupported.model_fields[str(info.field_name)].default, []):
        raise ValueError("Baton does not support this extension of vLLM's; leave it out")
    return value


Lacking = Annotated[Any, AfterValidator(_asks_for_nothing)]


class Unsupported(Body):
    """vLLM's fields that Baton lacks. To ignore one would give a wrong answer, so only its default passes, or []."""

    add_generation_prompt: Lacking = True
    allowed_token_ids: Lacking = None
    bad_words: Lacking = None
    chat_template: Lacking = None
    continue_final_message: Lacking = False
    documents: Lacking = None
    include_stop_str_in_output: Lacking = False
    logits_processors: Lacking = None
    prompt_logprobs: Lacking = None
    return_token_ids: Lacking = False
    return_tokens_as_token_ids: Lacking = False
    skip_special_tokens: Lacking = True
    truncate_prompt_tokens: Lacking = None
    use_beam_search: Lacking = False


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingOptions(SamplingFields, Body):
    """The fields that mean the same in every dialect."""

    model: str | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)


class GenerationOptions(SamplingOptions, StructuredOptions, Unsupported):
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

    def params(self, logprobs: int | None) -> GenerationParams:
        constraint = self.constraint()
        if not all(map(_INTEGER.fullmatch, self.logit_bias)):
            raise ApiError('The keys of `logit_bias` must be token ids, like "42".', "logit_bias")
        given = {name: value for name in SamplingFields.model_fields if (value := getattr(self, name)) is not None}
        return GenerationParams(
            n=self.n,
            max_tokens=getattr(self, self.length_field),
            max_tokens_param=self.length_field,
            min_tokens=self.min_tokens,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            sampling=given,
            logit_bias={int(key): value for key, value in self.logit_bias.items()},
            seed=self.seed,
            logprobs=logprobs,
            constraint=constraint,
            cache_key=self.prompt_cache_key,
            cache_salt=self.cache_salt,
        )
