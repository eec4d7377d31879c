"""OpenAI's own schemas: openai/openai-openapi at f85dbe2 (MIT), without descriptions and with `nullable` rewritten."""

import json
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator


@cache
def _validator(name):
    definitions = json.loads((Path(__file__).parent / "openai_schemas/schemas.json").read_text())["$defs"]
    # OpenAI's own replies break its schema for completions: in a stream's chunks, and at an echo's first token.
    choice = definitions["CreateCompletionResponse"]["properties"]["choices"]["items"]["properties"]
    choice["finish_reason"] = {"anyOf": [choice["finish_reason"], {"type": "null"}]}
    for key in ("token_logprobs", "top_logprobs"):
        column = choice["logprobs"]["anyOf"][0]["properties"][key]
        column["prefixItems"] = [{"anyOf": [column["items"], {"type": "null"}]}]
    return Draft202012Validator({"$defs": definitions, "$ref": f"#/$defs/{name}"})


def conforming(name, body):
    _validator(name).validate(body)
    return body


def properties(name):
    """The names of an object's fields."""
    definitions = _validator(name).schema["$defs"]

    def of(schema):
        if "$ref" in schema:
            return of(definitions[schema["$ref"].rpartition("/")[2]])
        return set(schema.get("properties", ())).union(*map(of, schema.get("allOf", ())))

    return of(definitions[name])
