"""Samples answers to twenty varied schemas from a real server, and checks each with `jsonschema`.

python -m benchmarks.schemas [--url URL] [--each 10]
"""

import argparse
import contextlib
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from pydantic import BaseModel, Field

from tests.support.servers import Server
from tests.support.tokenizers import SMOL


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    nickname: str | None = Field(None, max_length=12)


WORD = {"type": "string", "maxLength": 16}
SMALL = {"type": "integer", "minimum": 0, "maximum": 120}
SCHEMAS = {
    "person": record(name={"type": "string"}, age={"type": "integer"}),
    "any object": {"type": "object"},
    "optional keys": {"type": "object", "properties": {"city": WORD, "zip": SMALL}, "additionalProperties": False},
    "extra keys": {"type": "object", "properties": {"a": SMALL}, "additionalProperties": {"type": "boolean"}},
    "map": {
        "type": "object",
        "patternProperties": {"^[a-z]{2,5}$": SMALL},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 3,
    },
    "enum of every type": {"enum": ["yes", 'say "no"\n', 2.5, None, True, [1, "a"], {"k": 0}]},
    "Chinese and emoji": record(城市={"enum": ["北京", "上海"]}, mood={"type": "string", "pattern": "^[😀-😎]{2}$"}),
    "ranges": record(
        score={"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        cold={"type": "integer", "minimum": -40, "exclusiveMaximum": -3},
    ),
    "multiples": record(
        weeks={"type": "integer", "multipleOf": 7, "minimum": -700, "maximum": 700},
        hours={"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 24},
    ),
    "lengths": record(code={"type": "string", "minLength": 5, "maxLength": 8}),
    "patterns": record(phone={"type": "string", "pattern": r"^\(\d{3}\) \d{3}-\d{4}$"}, tag=WORD | {"pattern": "a/"}),
    "dates": record(**{name: {"type": "string", "format": name} for name in ("date", "time", "date-time")}),
    "addresses": record(**{name: {"type": "string", "format": name} for name in ("ipv4", "uuid", "email")}),
    "list of records": array(record(item=WORD, count=SMALL), 2, 3),
    "tuple": {"type": "array", "prefixItems": [SMALL, WORD, {"type": "null"}], "items": False, "minItems": 3},
    "draft 7": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"a/b": SMALL},
        "type": "array",
        "items": [{"$ref": "#/definitions/a~1b"}, {"$ref": "#/items/0"}],
        "additionalItems": {"type": "boolean"},
        "maxItems": 4,
    },
    "unions": record(id={"anyOf": [SMALL, WORD]}, note={"type": ["string", "null"], "maxLength": 9}),
    "intersection": {"allOf": [record(a=SMALL, b=WORD), {"properties": {"a": {"minimum": 100}}}]},
    "tree": record(value=SMALL, children=array({"$ref": "#"}, 0, 2)),
    "pydantic's tagged union": Owner.model_json_schema(),
}


def validate(text, schema):
    validator = validator_for(schema, Draft202012Validator)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def sample(http, each, max_tokens):
    """How many answers ended for each reason. Raises if one that ended in `stop` is not valid."""

    def ask(name):
        body = {
            "messages": [{"role": "user", "content": f"Make up a short example in JSON. Subject: {name}."}],
            "response_format": response_format(SCHEMAS[name]),
            "temperature": 1,
            "seed": 0,
            "n": each,
            "max_tokens": max_tokens,
        }
        choices = http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
        for choice in choices:
            if choice["finish_reason"] == "stop":
                validate(choice["message"]["content"], SCHEMAS[name])
        return Counter(choice["finish_reason"] for choice in choices)

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(SCHEMAS, pool.map(ask, SCHEMAS), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help=f"a running server; by default one is started with {SMOL}")
    parser.add_argument("--each", type=int, default=10, help="answers to each schema")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        url = options.url or stack.enter_context(Server("serve", SMOL)).url
        http = stack.enter_context(httpx.Client(base_url=url, timeout=1800, trust_env=False))
        finishes = sample(http, options.each, 256)
    for name, counts in [*finishes.items(), ("all", sum(finishes.values(), Counter()))]:
        print(f"{name:24} {counts['stop']:4} ended in stop and are valid, {counts['length']:3} in length")


if __name__ == "__main__":
    main()
