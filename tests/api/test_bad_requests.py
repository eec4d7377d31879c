"""Bad input gets OpenAI's error form, before any stream starts, and harms nobody else."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.api.chat import ChatRequest
from gateway.api.completions import CompletionRequest
from tests.support.schemas import conforming
from tests.support.scripted import CONTEXT, COUNTING
from tests.support.tokenizers import sentencepiece_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": [{"role": "user", "content": "«ok»"}]}, COMPLETIONS: {"prompt": "«ok»"}}
VOCABULARY = len(sentencepiece_tokenizer())


def refusal(server, response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json" and response.headers["x-request-id"]
    assert server.post(CHAT, **GOOD[CHAT])["choices"][0]["message"]["content"] == "ok"
    return conforming("ErrorResponse", response.json())["error"]


def message(**fields):
    return {"messages": [{"role": "user", "content": "hi"} | fields]}


SHARED = [
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": -0.1}, "temperature"),
    ({"temperature": 2.1}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": 2}, "min_p"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"frequency_penalty": 3}, "frequency_penalty"),
    ({"presence_penalty": -3}, "presence_penalty"),
    ({"n": 0}, "n"),
    ({"n": 129}, "n"),
    ({"n": True}, "n"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": "5"}, "max_tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ({"seed": 2**70}, "seed"),
    ({"stop": 5}, "stop"),
    ({"stop": ["a", 5]}, "stop[1]"),
    ({"stop_token_ids": [VOCABULARY]}, "stop_token_ids"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {str(VOCABULARY): 1}}, "logit_bias"),
    ({"logit_bias": {"cat": 1}}, "logit_bias"),
    ({"logit_bias": {"5": 101}}, "logit_bias.5"),
    ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
]
CHAT_ONLY = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": "hi"}, "messages"),
    ({"messages": ["hi"]}, "messages[0]"),
    (message(role="robot"), "messages[0].role"),
    (message(content=5), "messages[0].content"),
    (message(content=None), "messages[0].content"),
    (message(content=[{"type": "image_url", "image_url": {"url": "x"}}]), "messages[0].content"),
    (message(content=[{"type": "input_audio"}]), "messages[0].content"),
    (message(audio={"id": "a"}), "messages[0].audio"),
    ({"max_completion_tokens": 0}, "max_completion_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ({"tools": [], "tool_choice": "required"}, "tool_choice"),
    ({"audio": {"voice": "a"}}, "audio"),
    ({"modalities": ["text", "audio"]}, "modalities"),
    ({"web_search_options": {}}, "web_search_options"),
    ({"moderation": {}}, "moderation"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
]
COMPLETIONS_ONLY = [
    *(({"prompt": prompt}, "prompt") for prompt in (None, 5, [], [[]], [1, "a"], [1.5], [-1], [[5], [VOCABULARY]])),
    ({"suffix": "end"}, "suffix"),
    ({"best_of": 3}, "best_of"),
    ({"logprobs": True}, "logprobs"),
]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [(CHAT, *case) for case in SHARED + CHAT_ONLY] + [(COMPLETIONS, *case) for case in SHARED + COMPLETIONS_ONLY],
)
def test_a_bad_field_is_named(scripted, path, fields, param):
    assert refusal(scripted, scripted.http.post(path, json=GOOD[path] | fields | {"stream": True}))["param"] == param


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"temperature": NaN}', b"[" * 100_000])
def test_a_body_that_is_not_a_json_object(scripted, body):
    assert "JSON" in refusal(scripted, scripted.http.post(CHAT, content=body))["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body(scripted, chunked):
    parts = [b" " * 2**20] * 9
    response = scripted.http.post(CHAT, content=iter(parts) if chunked else b"".join(parts))
    assert "8 MiB" in refusal(scripted, response, 413)["message"]


def test_an_unknown_model_route_or_method(scripted):
    error = refusal(scripted, scripted.http.post(CHAT, json=GOOD[CHAT] | {"model": "gpt-4"}), 404)
    assert error["code"] == "model_not_found" and "scripted" in error["message"]
    assert "/v1" in refusal(scripted, scripted.http.post("/chat/completions", json=GOOD[CHAT]), 404)["message"]
    assert "POST" in refusal(scripted, scripted.http.get(CHAT), 405)["message"]


@pytest.mark.parametrize(
    ("fields", "length"),
    [
        ({"prompt": [5] * (CONTEXT + 1)}, CONTEXT + 1),
        ({"prompt": [5] * CONTEXT}, CONTEXT),
        ({"prompt": [5] * 100, "max_tokens": CONTEXT}, 100),
        ({"prompt": "b" * 4_000_000}, 4_000_000),
    ],
)
def test_a_prompt_past_the_context(scripted, fields, length):
    error = refusal(scripted, scripted.http.post(COMPLETIONS, json=fields))
    assert error["code"] == "context_length_exceeded"
    assert f"maximum context length is {CONTEXT}" in error["message"] and f"{length} " in error["message"]


def test_other_streams_go_on_beside_a_bad_request(scripted):
    stream = scripted.stream(COMPLETIONS, prompt="count", max_tokens=60)
    text = next(stream)["choices"][0]["text"]
    refusal(scripted, scripted.http.post(COMPLETIONS, json={"prompt": [VOCABULARY]}))
    text += "".join(chunk["choices"][0]["text"] for chunk in stream)
    assert text == f" {COUNTING}"[:60]


anything = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 3) | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "role", "1", ""]), inner),
    max_leaves=4,
)


@pytest.mark.parametrize(("path", "kind"), [(CHAT, ChatRequest), (COMPLETIONS, CompletionRequest)])
@settings(max_examples=200)
@given(data=st.data())
def test_no_value_in_any_field_is_a_server_error(scripted, path, kind, data):
    name = data.draw(st.sampled_from([name for name in kind.model_fields if name != "ignore_eos"]))
    body = GOOD[path] | {"max_tokens": 2, name: data.draw(anything)}
    assert scripted.http.post(path, content=json.dumps(body)).status_code in (200, 400, 404)
