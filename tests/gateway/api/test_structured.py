"""Structured output through the running server."""

import json
import re

import pytest

from benchmarks.schemas import SCHEMAS, Owner, response_format, sample, validate

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Describe a pet in JSON."}]
DIGITS = {"structured_outputs": {"regex": r"\d{3}"}}


def test_sampled_answers_that_stop_are_valid(smol):
    finishes = sample(smol.http, each=1, max_tokens=64)
    assert sum(counts["stop"] for counts in finishes.values()) >= len(SCHEMAS) // 2


def test_the_sdk_parses_an_answer(smol):
    reply = smol.client.chat.completions.parse(model=smol.workers[0]["model"], messages=HELLO, response_format=Owner)
    assert isinstance(reply.choices[0].message.parsed, Owner)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (DIGITS, r"\d{3}"),
        ({"structured_outputs": {"choice": ["北京", "a b"], "disable_additional_properties": False}}, "北京|a b"),
        ({"structured_outputs": {"grammar": 'root ::= "x=" [0-9]'}}, r"x=\d"),
        ({"structured_outputs": {"json": '{"type": "boolean"}'}}, "true|false"),
        ({"guided_json": {"const": [1]}, "response_format": {"type": "text"}}, r"\[1\]"),
        ({"guided_regex": "a\nUser:b"}, "a\nUser:b"),
        ({"guided_choice": ["no"], "stop": ["<|im_start|>"], "min_tokens": 8}, "no"),
        ({"guided_choice": ["a<repo_name>"], "stop": "<repo_name>"}, "a<repo_name>"),
        ({"guided_grammar": 'start: "y" /[0-9]/'}, r"y\d"),
    ],
)
def test_each_form_holds_plain_and_streamed(smol, fields, pattern):
    (plain,) = smol.post(TEXT, prompt="Hi", **fields)["choices"]
    chunks = [chunk["choices"][0] for chunk in smol.stream(CHAT, messages=HELLO, **fields)]
    assert re.fullmatch(pattern, plain["text"])
    assert re.fullmatch(pattern, "".join(chunk["delta"].get("content") or "" for chunk in chunks))
    assert plain["finish_reason"] == chunks[-1]["finish_reason"] == "stop"


def test_json_object(smol):
    closing = {str(token): 8 for token in smol.post("/tokenize", prompt="}")["tokens"]}
    body = {"messages": HELLO, "response_format": {"type": "json_object"}, "temperature": 0, "logit_bias": closing}
    assert isinstance(json.loads(smol.post(CHAT, **body)["choices"][0]["message"]["content"]), dict)


def test_a_schema_that_refers_to_itself_gives_valid_json_or_a_prefix(smol):
    body = {"messages": HELLO, "response_format": response_format(SCHEMAS["tree"]), "temperature": 0}
    (short,), (long,) = (smol.post(CHAT, **body, max_tokens=count)["choices"] for count in (6, 60))
    assert short["finish_reason"] == "length" and short["message"]["content"].startswith('{"value":')
    assert long["message"]["content"].startswith(short["message"]["content"])
    if long["finish_reason"] == "stop":
        validate(long["message"]["content"], SCHEMAS["tree"])


def test_ignore_eos_goes_on_without_adding_text(smol):
    reply = smol.post(TEXT, prompt="Hi", max_tokens=8, ignore_eos=True, **DIGITS)
    assert re.fullmatch(r"\d{3}", reply["choices"][0]["text"])
    assert reply["usage"]["completion_tokens"] == 8


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"response_format": response_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": response_format({"type": "number", "multipleOf": 0.1})}, "multipleOf"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "json_schema.schema"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, **DIGITS}, "only one"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "must look like"),
        ({"response_format": response_format({}) | {"type": "text"}}, "must look like"),
        ({"structured_outputs": {"whitespace_pattern": " *"}}, "whitespace_pattern"),
        ({"structured_outputs": {"choice": []}}, "choice"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"guided_json": [1]}, "guided_json"),
        ({"guided_whitespace_pattern": " *"}, "guided_whitespace_pattern"),
        ({"guided_decoding_backend": "outlines"}, "guided_decoding_backend"),
        ({"stop": "1", **DIGITS}, "`stop`"),
        ({"stop_token_ids": [300], **DIGITS}, "`stop_token_ids`"),
    ],
)
def test_what_is_not_enforced_is_refused_before_the_stream(scripted, path, fields, word):
    body = {"messages": HELLO} if path == CHAT else {"prompt": "Hi"}
    response = scripted.http.post(path, json=body | fields | {"stream": True})
    assert response.status_code == 400
    assert word in response.json()["error"]["message"]
