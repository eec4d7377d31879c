"""What the gateway refuses, and that whatever the rest allows is valid. Random walks stand in for a model."""

import asyncio
import calendar
import json
import random
import re
from functools import reduce

import jsonschema_rs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.schemas import SCHEMAS, SMALL, WORD, record, validate
from gateway.errors import ApiError
from gateway.text.answer import Detokenizer
from gateway.text.grammar import rules
from gateway.text.grammar.keywords import FORMATS
from gateway.text.grammar.rules import choice_rule, compose, grammar_rule, json_rule, regex_rule
from gateway.text.vocabulary import Vocabulary
from tests.support.engines import request
from workers.common.encoding import EncodeError
from workers.model.sampling.grammar import GrammarError, Grammars, allows
from workers.protocol.messages import TokenizerInfo

pytestmark = pytest.mark.slow

WORDS = ['{"', '":', '",', '"}', " {", " a", "  ", "true", "null", "<eos>", "<call>", "<tool>"]
PIECES = [*map(chr, range(256)), *WORDS]
EOS, CALL, TOOL = range(len(PIECES) - 3, len(PIECES))  # the last is an ordinary token, like Qwen's <tool_call>
SIZE = len(PIECES) + 20
BLANK = {"backend": None, "options": {}, "prefix_ids": [], "suffix_ids": [], "turn_end": None}


class Follower:
    """A grammar, as the gateway and then a worker see it."""

    def __init__(self, make, source, lark="start: answer", strips_space=False, continues_text=False, **fields):
        info = TokenizerInfo(**BLANK, pieces=PIECES, special_ids=[EOS, CALL], strips_space=strips_space)
        self.vocabulary, self.grammars = Vocabulary(info, SIZE), Grammars(info, SIZE, [EOS])

        async def check():
            named = {"answer": await make(source, "field")}
            return await compose(lark, named, self.vocabulary, "field", continues_text=continues_text)

        self.request = request([0], 1000, grammar=asyncio.run(check()), **{"stop_ids": [EOS]} | fields)

    def next(self, tokens):
        mask = self.grammars.constrain(self.request).masks([0, *tokens], [])[0]
        return {token for token in range(SIZE) if allows(mask, token)}

    def accepts(self, text):
        try:
            return EOS in self.next(list(text.encode()))
        except GrammarError:
            return False

    def walks(self, count, longest=300):
        """The texts of the walks that end."""
        draw, texts = random.Random(0), []
        for _ in range(count):
            constraint, tokens = self.grammars.constrain(self.request), [0]
            while tokens[-1] != EOS and len(tokens) < longest:
                allowed = np.unpackbits(constraint.masks(tokens, [])[0], bitorder="little").nonzero()[0].tolist()
                assert CALL not in allowed and allowed[-1] < len(PIECES)
                closing = [token for token in allowed if token == EOS or PIECES[token] in '"]}@,']
                tokens.append(draw.choice(closing if closing and draw.random() < 0.3 else allowed))
            if tokens[-1] == EOS:
                texts.append(Detokenizer(self.vocabulary).push_all(tokens[1:]))
        return texts


def refusal(make, source):
    with pytest.raises(ApiError) as caught:
        asyncio.run(make(source, "field"))
    assert (caught.value.status, caught.value.param) == (400, "field")
    return str(caught.value)


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("strips_space", [False, True])
def test_any_walk_that_ends_is_valid(name, strips_space):
    texts = Follower(json_rule, SCHEMAS[name], strips_space=strips_space).walks(12)
    assert texts
    for text in texts:
        validate(text, SCHEMAS[name])


@pytest.mark.parametrize("name", FORMATS)
def test_formats_hold(name):
    schema = {"type": "string", "format": name}
    validator = jsonschema_rs.Draft202012Validator(schema, validate_formats=True)
    texts = Follower(json_rule, schema).walks(40)
    assert texts
    assert [text for text in texts if not validator.is_valid(json.loads(text))] == []


def test_dates_are_those_of_the_calendar():
    date = Follower(json_rule, {"type": "string", "format": "date"})
    for year in (1900, 2000, 2023, 2024):
        for month in range(1, 13):
            last = calendar.monthrange(year, month)[1]
            assert date.accepts(f'"{year}-{month:02}-{last}"') and not date.accepts(f'"{year}-{month:02}-{last + 1}"')


def schemas(inner):
    names, numbers, counts = st.sampled_from("ab"), st.sampled_from([-3, 0, 0.5, 2, 10]), st.integers(0, 3)
    keywords = {
        "type": st.sampled_from(["object", "array", "string", "integer", "number", ["null", "boolean"]]),
        "enum": st.lists(st.sampled_from([0, 1, True, None, "a", "", [], {"a": 1}]), min_size=1, max_size=3),
        "required": st.lists(names, unique=True),
        "pattern": st.sampled_from(["^a", "b$", r"^\d+$"]),
        "multipleOf": st.sampled_from([0.5, 3]),
        "properties": st.dictionaries(names, inner),
        "patternProperties": st.dictionaries(st.just("^a"), inner),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], numbers),
        **dict.fromkeys(["minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"], counts),
        **dict.fromkeys(["items", "additionalProperties"], inner),
        **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], st.lists(inner, min_size=1, max_size=2)),
    }
    return st.lists(st.one_of([st.tuples(st.just(key), value) for key, value in keywords.items()]), max_size=6).map(
        dict
    )


@settings(max_examples=60)
@given(schemas(schemas(schemas(st.booleans()) | st.booleans()) | st.booleans()))
def test_any_schema_is_refused_or_enforced(schema):
    try:
        follower = Follower(json_rule, schema)
    except ApiError as error:
        assert error.status == 400
        return
    for text in follower.walks(6, 60):
        validate(text, schema)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("uniqueItems", True),
        ("multipleOf", 0.1),
        ("multipleOf", 0),
        ("not", {"type": "null"}),
        ("if", {"type": "null"}),
        ("contains", SMALL),
        ("propertyNames", {"maxLength": 3}),
        ("dependentRequired", {"a": ["b"]}),
        ("dependentSchemas", {"a": {"required": ["b"]}}),
        ("dependencies", {"a": ["b"]}),
        ("unevaluatedProperties", False),
        ("unevaluatedItems", False),
        ("$dynamicRef", "#a"),
        ("oneOf", [{"type": "integer"}, {"type": "number"}]),
        ("oneOf", [{"enum": [1, "a"]}, {"const": 1.0}]),
        ("format", "regex"),
        ("pattern", "^(?=a)"),
        ("pattern", "a\\"),
        ("patternProperties", {"a": SMALL, "b": WORD}),
        ("minProperties", 2),
        ("properties", dict.fromkeys(map(str, range(1001)), True)),
        ("maxItems", 10**9),
        ("minLength", -1),
        ("minimum", 1e19),
        ("const", 2**53 + 1),
        ("enum", ["\x01"]),
        ("required", True),
        ("type", "str"),
        ("$ref", "other.json"),
        ("$ref", "#/$defs/missing"),
    ],
)
def test_a_keyword_that_is_not_enforced_is_named(keyword, value):
    assert keyword in refusal(json_rule, record(a={"type": "array", "items": {keyword: value}}))


RECURSIVE_UNION = {
    "oneOf": [{"$ref": "#/$defs/box"}, {"type": "object", "properties": {"is": {"const": "toy"}}}],
    "$defs": {"box": {"type": "object", "properties": {"is": {"const": "box"}, "in": {"$ref": "#"}}}},
}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": SMALL}}, '{"a": 1, "b": "x"}', r'{"a": 1, "\u0061": "x"}'),
        ({"type": "object"}, '{"a": [1,2]}', '{"a":  1}'),
        (SMALL | {"x-guidance": {"lenient": True}, "uniqueItems": False, "format": "int32"}, "5", "500"),
        (record(a=SMALL) | {"x-guidance": {"key_separator": "="}}, '{"a":1}', '{"a"=1}'),
        (record(uniqueItems=SMALL, **{"not": {"const": {"if": 1}}}), '{"uniqueItems":1,"not":{"if":1}}', "{}"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"prefixItems": [SMALL], "additionalItems": False}, "[1]", '["a"]'),
        ({"type": "integer", "maximum": 2**60 - 1}, str(2**59), str(2**60)),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(-(2**62)), str(2**63)),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, "-1.5", "4e38"),
        (RECURSIVE_UNION, '{"is":"box","in":{"is":"toy"}}', '{"is":"box","in":{}}'),
        ({"oneOf": [{"const": 1}, {"const": 2}]}, "2", "3"),
        (SCHEMAS["pydantic's tagged union"], '{"pet":{"kind":"cat","lives":1}}', '{"pet":{"lives":1}}'),
    ],
)
def test_corners_of_json_schema(schema, good, bad):
    follower = Follower(json_rule, schema)
    assert follower.accepts(good) and not follower.accepts(bad)


@pytest.mark.parametrize("strips_space", [False, True])
@pytest.mark.parametrize(
    ("make", "source", "pattern"),
    [
        (regex_rule, r"\d{2}/[a-c]+\n", r"\d{2}/[a-c]+\n"),
        (regex_rule, "[ a]{3}", "[ a]{3}"),
        (regex_rule, "", ""),
        (choice_rule, [" a", "ab", "abc", '"\\😀', "<eos>"], ' a|ab|abc|"\\\\😀|<eos>'),
        (grammar_rule, 'root ::= word "b" [\\u00e9\\u005d]\nword ::= [ab]+', r"[ab]+b[é\]]"),
        (grammar_rule, 'root ::= "(" root ")" | "x"', r"\(*x\)*"),
        (grammar_rule, '?start: N ("::=" N)?\nN: /[0-9]/\n%import common.WS', r"\d(::=\d)?"),
    ],
)
def test_regexes_choices_and_grammars(make, source, pattern, strips_space):
    texts = Follower(make, source, strips_space=strips_space).walks(30)
    assert len(texts) == 30
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []


CHAIN = "\n".join(f'r{at}: "a" r{at + 1}' for at in range(20000))


@pytest.mark.parametrize(
    ("make", "source", "words"),
    [
        (json_rule, {"$ref": "#"}, "no value fits"),
        (json_rule, {"type": "integer", "minimum": 2, "maximum": 1}, "no value fits"),
        (json_rule, reduce(lambda inner, _: record(a=inner), range(49), {}), "limit of 48"),
        (json_rule, reduce(lambda inner, _: record(a=inner), range(400), {}), "too deeply"),
        (json_rule, {"description": "a" * 2**20}, "limit of 1 MiB"),
        (grammar_rule, "start: " + " | ".join(f'"a" "{at}"' for at in range(11000)), "too many alternatives"),
        (regex_rule, "(", "unclosed group"),
        (regex_rule, "a\\", "backslash"),
        (grammar_rule, "root ::= missing", "not valid GBNF"),
        (grammar_rule, 'start: a\na: "x" $', "line 2"),
        (grammar_rule, 'start: "a" } more: %lark { start: "b"', "line 1"),
        (grammar_rule, '{"grammars": [{"json_schema": {}}]}', "line 1"),
        (grammar_rule, "start: <[3]>", "special token"),
        (grammar_rule, "start: a\na[temperature=0.5]: /.*/", "`temperature`"),
        (grammar_rule, f'start: r0\n{CHAIN}\nr20000: "a"', "depth"),  # it overflows llguidance's stack
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_say_why_and_harm_nothing(make, source, words):
    assert words in refusal(make, source)
    assert asyncio.run(regex_rule(re.escape(words), "field"))


def test_the_deepest_schema_allowed_compiles():
    follower = Follower(json_rule, reduce(lambda inner, _: record(a=inner), range(48), {}))
    assert follower.accepts('{"a":' * 48 + "1" + "}" * 48)


def test_a_schema_is_checked_once(monkeypatch):
    first = asyncio.run(json_rule(record(once=SMALL), "field"))
    monkeypatch.setattr(rules._CHECKER, "_pool", None)
    assert asyncio.run(json_rule(record(once=SMALL), "field")) == first


@pytest.mark.parametrize(
    ("regex", "prefix"),
    [("ab(c|d)", "ab"), ("abc?", "ab"), ("ab", "ab"), ("a?b", ""), ("", ""), ("é(你|好)", "é"), ("a{999}", "a" * 64)],
)
def test_a_rule_knows_how_every_match_begins(regex, prefix):
    assert asyncio.run(regex_rule(regex, "field")).prefix == prefix


def test_stop_ids_wait_until_the_text_is_whole():
    follower = Follower(regex_rule, "[ab]{2,3}", stop_ids=[EOS, CALL, ord("b")])
    assert follower.next(b"a") == {ord("a")}
    assert follower.next(b"aa") == {ord("a"), ord("b"), EOS, CALL}


def test_a_grammar_may_name_tokens_and_end_in_a_stop_id():
    follower = Follower(regex_rule, "a", f"start: <[{TOOL}]> answer <[{CALL}]>", stop_ids=[EOS, CALL])
    assert [follower.next(tokens) for tokens in ([], [TOOL], [TOOL, 97])] == [{TOOL}, {97}, {CALL}]
    with pytest.raises(GrammarError, match="stop ids"):
        Follower(regex_rule, "a", f"start: <[{CALL}]> answer", stop_ids=[CALL]).next([])


def test_a_dropped_space_is_allowed_and_not_counted():
    first = Follower(regex_rule, "a| b", strips_space=True).next([])
    assert {PIECES[token] for token in first} == {"a", " a", " ", "  "}
    kept = Follower(regex_rule, "a| b", strips_space=True, continues_text=True).next([])
    assert {PIECES[token] for token in kept} == {"a", " "}


def test_an_answer_that_left_its_grammar_is_not_resumed():
    follower = Follower(regex_rule, "a+", generated=[98])
    with pytest.raises(EncodeError):
        follower.grammars.constrain(follower.request)
