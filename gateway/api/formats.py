"""The fields that ask for structured output: OpenAI's `response_format`, and vLLM's `structured_outputs`."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

import orjson
from pydantic import Field, field_validator

from gateway.api.http import Body
from gateway.errors import ApiError
from gateway.fleet.fleet import Model
from gateway.text.grammar import Rule, choice_rule, grammar_rule, json_rule, regex_rule

ANY_OBJECT = {"type": "object"}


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


class Formats(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    # vLLM's older names.
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, min_length=1)
    guided_grammar: str | None = None
    guided_whitespace_pattern: Any = None
    guided_decoding_backend: Any = None
    structural_tag: Any = None

    @field_validator("guided_whitespace_pattern", "structural_tag")
    @classmethod
    def _needs_a_grammar(cls, value: Any) -> Any:
        raise ValueError("it is not supported; write a `grammar` in `structured_outputs` instead")

    @field_validator("guided_decoding_backend")
    @classmethod
    def _one_backend(cls, value: Any) -> Any:
        if value not in ("auto", "guidance"):
            raise ValueError("the only back end is llguidance; leave it out")
        return value


async def answer_rule(body: Formats, model: Model) -> Rule | None:
    """What the answer must match, if anything. With a rule, add no stop string: it would cut the answer short."""
    asked = _asked(body)
    if not asked:
        return None
    (param, make, source), *others = asked
    if others:
        raise ApiError(f"`{param}` and `{others[0][0]}` both constrain the answer. Send only one.", param)
    refuse_text_stops(body, model, param)
    return await make(source, param)


def refuse_text_stops(body: Formats, model: Model, cause: str) -> None:
    """Stopping at text could end an answer with `stop` before it is valid. Special tokens wait until it is."""
    vocabulary = model.tokenizer.vocabulary
    stops = {
        "stop": set(getattr(body, "stop", ())) - vocabulary.special_by_text.keys(),
        "stop_token_ids": set(getattr(body, "stop_token_ids", ())) - vocabulary.special - {*model.handshake.stop_ids},
    }
    for param, textual in stops.items():
        if textual:
            message = f"`{param}` could cut short the answer that `{cause}` asks for, which ends by itself"
            raise ApiError(f"{message}. Leave `{param}` out, or name only special tokens.", param)


def _asked(body: Formats) -> list[tuple[str, Callable[[Any, str], Awaitable[Rule]], Any]]:
    """Each constraint's field, what makes its rule, and from what."""
    form = body.response_format or ResponseFormat(type="text")
    if form.type == "json_schema" and form.json_schema is None:
        param = "response_format.json_schema"
        raise ApiError(f"`{param}` is required.", param, code="missing_required_parameter")
    schema = form.json_schema.schema_ if form.json_schema and form.type == "json_schema" else None
    outputs = body.structured_outputs or StructuredOutputs.model_construct()
    for name, value in (outputs.model_extra or {}).items():
        if value is not False:
            param = f"structured_outputs.{name[:64]}"
            raise ApiError(f"`{param}` is not supported. Use json, json_object, regex, choice or grammar.", param)
    fields: list[tuple[str, Callable[[Any, str], Awaitable[Rule]], Any]] = [
        ("response_format", json_rule, ANY_OBJECT if form.type == "json_object" else None),
        ("response_format.json_schema.schema", json_rule, schema),
        ("structured_outputs.json_object", json_rule, ANY_OBJECT if outputs.json_object else None),
        ("structured_outputs.json", _schema_rule, outputs.json_),
        ("structured_outputs.regex", regex_rule, outputs.regex),
        ("structured_outputs.choice", choice_rule, outputs.choice),
        ("structured_outputs.grammar", grammar_rule, outputs.grammar),
        ("guided_json", _schema_rule, body.guided_json),
        ("guided_regex", regex_rule, body.guided_regex),
        ("guided_choice", choice_rule, body.guided_choice),
        ("guided_grammar", grammar_rule, body.guided_grammar),
    ]
    return [field for field in fields if field[2] is not None]


async def _schema_rule(schema: Any, param: str) -> Rule:
    try:
        schema = orjson.loads(schema) if isinstance(schema, str) else schema
    except orjson.JSONDecodeError as error:
        raise ApiError(f"`{param}` is not valid JSON: {error}.", param) from None
    if not isinstance(schema, dict):
        raise ApiError(f"`{param}` must be a JSON Schema: an object, or the text of one.", param)
    return await json_rule(schema, param)
