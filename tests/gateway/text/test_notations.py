"""Arguments that aren't JSON: against what real templates write, jsonschema, and transformers' parser."""

import asyncio
import json
import random
import re
from copy import copy
from dataclasses import astuple, replace
from itertools import islice

import pytest
from jsonschema import Draft202012Validator, FormatChecker
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from gateway.api.openai.tools import Function
from gateway.errors import ApiError
from gateway.text.turns.layout import lark
from tests.support.families import family_tokenizer
from tests.support.tokenizers import sentencepiece_tokenizer
from tests.support.turns import USER, Family, family, wander
from workers.model.sampling.grammar import allows
from workers.protocol.messages import GenerateRequest

NAMES = ["qwen3.5", "glm4.5", "glm4.7", "gemma4"]
every_notation = pytest.mark.parametrize("name", NAMES)
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
CODE = "\n  if a < b:\r\n\tprint(\"\\n\", '</param', {1: [2]})  \x1b é🦙\n\n"
TREE = {
    "type": "object",
    "properties": {"name": STRING, "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    "required": ["name"],
    "additionalProperties": False,
}
SHAPES = [
    {"properties": {"kind": {"const": kind}, "size": size}, "required": ["kind"]}
    for kind, size in (("a", INTEGER), ("b", STRING))
]

# A property's schema, values that fit it, and values that don't.
VALUES = [
    (
        STRING,
        ["", " ", "\n", CODE, "007", "1", "-1.5e3", "true", "None", "null", '{"a": 1}', "[1]", '"q"', "a,b:c}"],
        [],
    ),
    (INTEGER, [0, -12, 2**60], [1.5, "a", True, None, [1]]),
    ({"type": "number"}, [1, -0.5, 1e-07, 1e20], ["1.", "01"]),
    ({"type": "integer", "minimum": 3, "maximum": 20, "multipleOf": 2}, [4, 20], [2, 5, 22]),
    ({"type": "boolean"}, [True, False], [1, "yes"]),
    ({"type": ["string", "null"]}, [None, "1", "Nonesuch", "None\nat all", "", "True"], []),
    ({"anyOf": [STRING, {"type": "integer", "minimum": 5}]}, [5, 12, "5 cats", "1.5", "007"], [3]),
    ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, ["[a-z]*", "[", ["a", "]"], []], [[1]]),
    ({}, [1, 1.5, None, True, "a", "1\n2", "{a}", [], {}, [1, {"a": [None, True, "}"]}]], []),
    (
        {"enum": ["a", "ab", "a\nb", 2, None, [1], {"k": "v"}]},
        ["a", "ab", "a\nb", 2, None, [1], {"k": "v"}],
        ["b", 3, [2], [], {}],
    ),
    ({"type": "string", "enum": ["1", "long", 2], "maxLength": 2}, ["1"], ["long", 2]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["é\n", "abc"], ["a", "abcd"]),
    ({"type": ["string", "array"], "maxLength": 100_000}, ["a\n<b"], []),
    ({"type": "string", "pattern": r"^a/\d+$|z"}, ["a/12", "a\nzb"], ["a/", "ba/1", "a/1b", "a/٣"]),
    ({"allOf": [STRING, {"pattern": "^a"}, {"pattern": "b$"}]}, ["ab", "a-b"], ["a", "b"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29"]),
    ({"type": "string", "format": "uri"}, ["https://a.b:80/c%20d?e=f#g", "mailto:a@b.c", "file:///a"], ["a b", "/a"]),
    ({"type": "string", "format": "email"}, ["a.b@c.de"], ["a"]),
    ({"type": "string", "format": "ipv4"}, ["10.0.0.255"], ["1.2.3.256"]),
    ({"type": "string", "format": "ipv6"}, ["::1", "fe80::1:2", "1:2:3:4:5:6:7:8"], ["1::2::3"]),
    ({"type": "string", "format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
    ({"type": "string", "format": "duration"}, ["P1DT2H", "P3W"], ["P"]),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]], [[1], [1] * 4, [1, "2"]]),
    (
        {"type": "array", "prefixItems": [STRING, INTEGER], "items": False},
        [[], [CODE[:30]], ["1", 1]],
        [[1], ["a", 1, 1]],
    ),
    ({"$ref": "#/$defs/tree"}, [{"name": "1", "kids": [{"name": "b", "kids": []}]}], [{}, {"name": "a", "kids": [{}]}]),
    (
        {"type": "object", "oneOf": SHAPES},
        [{"kind": "a", "size": 1}, {"kind": "b", "size": "1"}],
        [{"kind": "a", "size": "1"}],
    ),
    ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a b": 1, "c": 2}], [{"a": "1"}]),
]


def arguments_of(properties, required=(), **more):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    } | more


def tool_with(schema):
    return arguments_of({"v": schema}, ["v"]) | {"$defs": {"tree": TREE}}


def read(model, schema, *calls, **fields):
    """What comes of these calls as the template writes them, or None if the grammar refuses them."""
    ids = model.written("Hm.", "", [("f", each) for each in calls])
    layout = model.layout({"f": schema}, **fields)
    if not model.permits(layout, ids, {"f": schema}):
        return None
    *_, found, finish, _ = model.parse(layout, ids)
    assert finish == "tool_calls" and model.parse(layout, ids, [1])[2] == found
    return [arguments for _, arguments in found]


def same(found, *calls):
    """Compared as JSON, in which True isn't 1."""
    return found and json.dumps(list(map(json.loads, found)), sort_keys=True) == json.dumps(calls, sort_keys=True)


@every_notation
def test_a_value_reads_back_if_it_fits_its_schema_and_is_refused_if_not(name):
    for schema, good, bad in VALUES:
        for value in good:
            assert same(read(family(name), tool_with(schema), {"v": value}), {"v": value}), (schema, value)
        for value in bad:
            assert read(family(name), tool_with(schema), {"v": value}) is None, (schema, value)


@pytest.mark.slow
@every_notation
def test_whatever_the_grammar_allows_fits_the_schema(name):
    model, liked = family(name), ["1", "None", "true", "[", "]", "{", "}", '"', ",", ":", "a", "z", "b", "kind:"]
    liked += [f"b{astuple(model.style.calls.notation)[-2:][0]}"]  # a string that ends in "b"
    for seed, (schema, *_) in enumerate(VALUES):
        schemas = {"f": tool_with(schema)}
        layout = model.layout(schemas, text="none", parallel=False)
        answers = (model.parse(layout, wander(model, layout, seed * 99 + turn, schemas, liked)) for turn in range(40))
        ended = list(islice((calls[0][1] for _, _, calls, finish, _ in answers if finish == "tool_calls"), 4))
        assert len(ended) == 4, schema
        for arguments in ended:
            Draft202012Validator(schemas["f"], format_checker=FormatChecker()).validate(json.loads(arguments))


@every_notation
def test_arguments_come_in_any_order_and_only_the_optional_may_be_missing(name):
    model, values = family(name), {"b": "1", "ab": 1, "a": True, "c d": [1]}
    properties = {"b": STRING, "ab": INTEGER, "a": {"type": "boolean"}, "c d": {"type": "array"}, "never": False}
    schema, chance = arguments_of(properties, ["ab", "b"]), random.Random(0)
    for _ in range(16):
        call = dict(chance.sample(list(values.items()), chance.randint(1, 4)))
        found = read(model, schema, call, values, text="none")
        assert same(found, call, values) if {"ab", "b"} <= call.keys() else found is None
    assert read(model, schema, values | {"other": 1}) is read(model, schema, values | {"never": 1}) is None
    assert read(model, arguments_of({}), {}) == ["{}"]


@every_notation
def test_an_argument_cannot_come_twice(name):
    model, schemas = family(name), {"f": arguments_of({"x": INTEGER, "y": INTEGER}, additionalProperties=True)}
    text = model.tokenizer.decode(model.written("Hm.", "", [("f", {"x": 1, "Y": 2})]))
    permitted = [model.permits(model.layout(schemas), model.encode(text.replace("Y", key)), schemas) for key in "xyz"]
    assert permitted == [False, True, True]


@pytest.mark.parametrize("required", [2, 66])
def test_more_properties_than_a_rule_has_bits(required):
    call = {f"p{at:02}": at for at in range(70)}
    schema = arguments_of(dict.fromkeys(call, INTEGER), list(call)[:required])
    call = dict(sorted(call.items(), key=lambda item: 64 <= item[1] < required))
    assert same(read(family("qwen3.5"), schema, call), call)
    del call[f"p{required - 1:02}"]
    assert read(family("qwen3.5"), schema, call) is None


@pytest.mark.parametrize("name", ["qwen3.5", "glm4.5"])
def test_json_may_hold_the_tag_that_ends_a_value(name):
    call = {"v": ["\n</parameter>", "</arg_value>"]}
    assert same(read(family(name), tool_with({"type": "array"}), call), call)


@every_notation
def test_a_string_streams_before_it_ends(name):
    model, schemas = family(name), {"f": tool_with({"type": ["string", "null"]})}
    ids = model.written("Hm.", "", [("f", {"v": "so far|and more"})])
    cut = ids.index(model.encode("|")[0])
    assert model.parse(model.layout(schemas), ids[:cut])[2:4] == ([("f", '{"v": "so far')], "length")


EDIT = 'start: "BEGIN" LF change+ "END" LF?\nchange: ("+" | "-") /(.*)/ LF -> line\n%import common.LF'
NESTED = 'start: list\nlist: "[" (list | WORD)* "]"\nWORD: "a".."c" "\\n"'


@every_notation
@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (["lark", EDIT], ['BEGIN\n+say("é\\n")\x1b\n-\nEND', "BEGIN\n+\nEND\n"], ["BEGIN\nEND", "BEGIN\n+a\nb\nEND"]),
        (["lark", NESTED], ["[[a\n]b\n]", "[]"], ["[d\n]", "[[]"]),
        (["lark", 'start: "GET" /[a-z]+/\n%ignore " "'], ["GET a", "GET  ab"], ["GET 1"]),
        (["regex", r"\d*"], ["12", ""], ["a"]),
    ],
)
def test_a_custom_tools_input_is_held_to_its_grammar(name, source, good, bad):
    found = [read(family(name), source, {"input": text}, custom_tools=frozenset("f")) for text in good + bad]
    assert found == [[text] for text in good] + [None] * len(bad)


@pytest.mark.parametrize("name", [*NAMES, "qwen3-coder", "smollm3"])
def test_the_next_prompt_begins_with_the_last_one_and_its_answer(name):
    model, call = family(name), {"a": CODE, "b": True, "c": {"d": [1.5]}}
    ids = model.written("Hm.", "", [("f", call), ("f", {})])
    reasoning, text, calls, *_ = model.parse(model.layout({"f": {"type": "object"}}), ids)
    functions = [{"name": tool, "arguments": json.loads(arguments)} for tool, arguments in calls]
    turn = {"role": "assistant", "content": text, "reasoning_content": reasoning}
    turn["tool_calls"] = [{"id": str(at), "type": "function", "function": each} for at, each in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": at, "content": "17C"} for at in "01"]
    later = model.render([USER, turn, *results], add_generation_prompt=True)
    assert later.startswith(model.tokenizer.decode(model.prompt + ids)) and later.count("17C") == 2


@pytest.mark.parametrize("is_recent", [True, False])
def test_gemmas_thought_stays_before_its_text_if_the_template_prints_it_there(is_recent):
    tokenizer = copy(family_tokenizer("gemma4"))
    if is_recent:  # later revisions print the thought of a message without calls too
        tokenizer.chat_template = tokenizer.chat_template.replace("_idx and message.get('tool_calls')", "_idx")
    call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": {}}}
    turn = {"role": "assistant", "content": "I look.", "reasoning_content": "Hm.", "tool_calls": [call]}
    prompt = Family(tokenizer).render([USER, turn, {"role": "tool", "tool_call_id": "1", "content": "17C"}])
    order = ["Hm.", "I look."] if is_recent else ["I look.", "Hm."]
    assert re.findall(r"Hm\.|I look\.|call:get|17C", prompt) == [*order, "call:get", "17C"]


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [("patternProperties", {"patternProperties": {"^a": INTEGER}}), ("pattern", STRING | {"pattern": "(^a|b$)"})],
)
def test_what_a_notation_cannot_hold_is_refused_or_logged(keyword, schema, caplog):
    function = {"name": "keys", "parameters": tool_with(schema)}
    notation = family("gemma4").style.notation
    with pytest.raises(ApiError, match=f"`{keyword}`.* is not supported"):
        asyncio.run(Function.model_validate(function | {"strict": True}).spec.rule(0, notation))
    asyncio.run(Function.model_validate(function).spec.rule(0, notation))
    assert f"not held to {keyword}" in caplog.text


def test_a_long_string_is_not_counted_to_a_limit_that_the_lexer_cannot_reach(caplog):
    model, script = family("glm4.5"), "print(1)\n" * 1600
    schema = arguments_of({"script": STRING | {"maxLength": 524288}, "name": STRING | {"maxLength": 2}})
    rule = asyncio.run(Function(name="long", parameters=schema).spec.rule(0, model.style.notation))
    assert "not held to a maxLength over 9999" in caplog.text

    def permits(call):
        grammar = f"{lark(model.layout({'f': schema}))}tool_0: {rule.expression}"
        request = GenerateRequest(prompt=[0], max_tokens=99999, stop_ids=model.stop_ids, grammar=grammar)
        constraint, ids = model.grammars.constrain(request), [0, *model.written("Hm.", "", [("f", call)])]
        return all(allows(constraint.masks(ids[:at], [])[0], ids[at]) for at in range(1, len(ids)))

    assert permits({"script": script, "name": "ab"}) and not permits({"name": "abc"})


@pytest.mark.parametrize(("name", "kind"), [("qwen3.5", "qwen3_5"), ("gemma4", "gemma4")])
def test_a_family_with_a_response_template_needs_no_row(name, kind):
    def renamed(text):
        """With markers that no row has."""
        text = re.sub(r"tool_call(?=[>|\\])", "run", text).replace("parameter=", "arg=")
        return re.sub(r'<\|\\?"\|>', "<q>", text)

    shipped = next(template for kinds, template in _RESPONSE_TEMPLATE_FALLBACKS.items() if kind in kinds)
    tokenizer = sentencepiece_tokenizer(renamed(family_tokenizer(name).chat_template))
    tokenizer.response_template = json.loads(renamed(json.dumps(shipped)))
    model, call = Family(tokenizer), {"a": "two\nlines", "b": "}"}
    assert model.style.calls.name == "response template"

    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": call}}] * 2}
    text = re.search(r"<\|?run>.*run\|?>", model.render([USER, turn]).partition("Hi")[2], re.DOTALL)[0]
    ids, schemas = [*model.encode(text), tokenizer.eos_token_id], {"f": arguments_of({"a": STRING, "b": STRING})}
    layout = replace(model.layout(schemas), thinking="no")
    ours = [json.loads(arguments) for _, arguments in model.parse(layout, ids)[2]]
    theirs = parse_response(text, tokenizer.response_template, prefix="")["tool_calls"]
    assert ours == [each["function"]["arguments"] for each in theirs] == [call] * 2
    assert model.permits(layout, ids, schemas)
