"""A custom tool's grammar holds its input inside a JSON string, and the input comes out as plain text."""

import json
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from gateway.text.grammar.checker import KINDS
from gateway.text.turns.custom import InputDecoder, as_arguments

BYTES = LLTokenizer("byte")
EDIT = r"""
start: "BEGIN" LF change+ "END" LF?  // a comment with a "
change: ("+" | "-") /(.*)/ LF -> line
%import common.LF
"""
NESTED = r"""
start: list
list: "[" (list | WORD)* "]"
WORD: "\"" "a".."c" "\n"
"""


def permits(expression, text):
    matcher = LLMatcher(BYTES, f"start: {expression}", log_level=0)
    return all(map(matcher.consume_token, as_arguments(text).encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (EDIT, ['BEGIN\n+say("é\\n")\t\n-\nEND', "BEGIN\n+\nEND\n"], ["BEGIN\nEND", "BEGIN\n+a\nb\nEND", "BEGIN\\n"]),
        ('start: "GET" /[a-z]+/\n%ignore " "', ["GET a", "GET  ab"], ["GET 1"]),
        (NESTED, ['[["a\n]"b\n]', "[]"], ['["d\n]', "[[]"]),
    ],
)
def test_a_lark_grammar_is_enforced(grammar, good, bad):
    expression = KINDS["input"](["lark", grammar])
    assert [text for text in good + bad if permits(expression, text)] == good


@pytest.mark.parametrize("regex", [r".+", r"(?s:.)\S*", r'[^"a]*\\?', r'("|\n){2}n?', r"\s[\\-n]+", r"(?i)N\W"])
def test_a_regex_matches_the_same_texts_as_in_python(regex):
    expression, rng = KINDS["input"](["regex", regex]), random.Random(0)
    for _ in range(150):
        text = "".join(rng.choices('an"\\\n\t ', k=rng.randint(0, 3)))
        assert permits(expression, text) == bool(re.fullmatch(regex, text)), text


def test_the_input_is_decoded_wherever_the_arguments_are_cut():
    text = 'a "b": \\n\n\té'
    arguments = json.dumps({"input": text}, ensure_ascii=False)
    for cut in range(len(arguments)):
        decoder = InputDecoder()
        assert decoder.push(arguments[:cut]) + decoder.push(arguments[cut:]) == text
