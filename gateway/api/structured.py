"""The fields that ask for structured output: OpenAI's `response_format`, and vLLM's `structured_outputs`."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

import orjson
from pydantic import Field, field_validator

from gateway.api.http import Body
from gateway.errors import ApiError
from gateway.text.grammar.rules import Rule, choice_rule, grammar_rule, json_rule, regex_rule

ANY_OBJECT = {"type": "object"}

# A constraint's field, what makes its rule, and from what.
Asked = tuple[str, Callable[[Any, str], Awaitable[Rule]], Any]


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


async def answer_rule(body: StructuredOptions) -> Rule | None:
    """What the answer must match, if anything."""
    asked = _asked(body)
    if not asked:
        return None
    (param, make, source), *others = asked
    if others:
        raise ApiError(f"`{param}` and `{others[0][0]}` both constrain the answer. Send only one.", param)
    return await make(source, param)


def _asked(body: StructuredOptions) -> list[Asked]:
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
    fields: list[Asked] = [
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
