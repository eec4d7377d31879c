"""Bad input gets OpenAI's error form, before any stream starts, and harms nobody else."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.server.routes import ROUTES
from tests.support.schemas import conforming
from tests.support.scripted import CONTEXT, COUNTING
from tests.support.tokenizers import sentencepiece_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
OK = [{"role": "user", "content": "«ok»"}]
GOOD = {
    CHAT: {"messages": OK},
    COMPLETIONS: {"prompt": "«ok»"},
    RESPONSES: {"input": "«ok»"},
    MESSAGES: {"messages": OK, "max_tokens": 9},
    "/chat": {"prompt": "«ok»"},
    "/instruct": {"instruction": "«ok»"},
    "/tokenize": {"prompt": "ok"},
    "/detokenize": {"tokens": [5]},
}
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
    ({"logit_bias": {"4_2": 1}}, "logit_bias"),
    ({"logit_bias": {"5": 101}}, "logit_bias.5"),
    ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
]
CHAT_ONLY = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": "hi"}, "messages"),
    ({"messages": ["hi"]}, "messages[0]"),
    (message(role="robot"), "messages[0].role"),
    (message(content=5), "messages[0].content"),
    (message(content=None), "messages[0].content"),
    (message(content=[{"type": "image_url", "image_url": {"url": "x"}}]), "messages"),
    (message(content=[{"type": "image_url", "image_url": {}}]), "messages[0].content"),
    (message(content=[{"type": "input_audio"}]), "messages[0].content"),
    (message(audio={"id": "a"}), "messages[0].audio"),
    ({"max_completion_tokens": 0}, "max_completion_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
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
UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
BAD_GRAMMAR = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "lark", "definition": "start: a"}}
RESPONSES_ONLY = [
    *(({"input": value}, "input") for value in (None, [], 5)),
    ({"input": [{"role": "user"}]}, "input[0]"),
    ({"input": [{"type": "computer_call"}]}, "input[0].type"),
    ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0]"),
    ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
    ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
    ({"input": [{"type": "item_reference", "id": "msg_0_0"}]}, "input[0].id"),
    ({"previous_response_id": "resp_0"}, "previous_response_id"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"seed": 2**70}, "seed"),
    ({"tools": [{"type": "computer"}]}, "tools[0].type"),
    ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    (
        {"tools": [{"type": "mcp"}, {"type": "namespace", "name": "n", "tools": [BAD_GRAMMAR]}]},
        "tools[1].tools[0].format",
    ),
    (
        {"tools": [{"type": "function", "name": "f", "parameters": UNENFORCEABLE, "strict": True}]},
        "tools[0].parameters",
    ),
    *(({"tool_choice": value}, "tool_choice") for value in ("required", "function", {"type": "function"})),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ({"text": {"format": {"type": "json_schema", "schema": UNENFORCEABLE}}}, "text.format.schema"),
    ({"truncation": "middle"}, "truncation"),
]
MESSAGES_ONLY = [
    ({"max_tokens": None}, "max_tokens"),
    (
        {
            "messages": [
                *OK,
                {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
            ]
        },
        "messages",
    ),
    (
        {"tools": [{"type": "web_search_20250305", "name": "s"}], "tool_choice": {"type": "tool", "name": "s"}},
        "tool_choice",
    ),
    (message(content=[{"type": "image"}]), "messages[0].content[0]"),
    (message(content=[{"type": "tool_result"}]), "messages[0].content[0]"),
    (message(content=[{"type": "tool_use", "id": "a", "name": "f", "input": {}}]), "messages[0]"),
    ({"system": [{"type": "document"}]}, "system[0].type"),
    ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
    ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
    ({"tools": [{"name": "f", "input_schema": UNENFORCEABLE, "strict": True}]}, "tools[0].input_schema"),
    ({"tool_choice": {"type": "any"}}, "tool_choice"),
    ({"output_config": {"format": {"type": "json_schema", "schema": UNENFORCEABLE}}}, "output_config.format.schema"),
]
BAD = {
    CHAT: SHARED + CHAT_ONLY,
    COMPLETIONS: SHARED + COMPLETIONS_ONLY,
    RESPONSES: RESPONSES_ONLY,
    MESSAGES: MESSAGES_ONLY,
    "/chat": [({"history": [["a"]]}, "history[0]"), ({"prompt": "b" * CONTEXT}, "prompt")],
    "/instruct": [({"instruction": None}, "instruction"), ({"instruction": "b" * CONTEXT}, "instruction")],
    "/tokenize": [({"prompt": None}, "prompt"), ({"messages": OK}, "prompt"), ({"prompt": "b" * 400_000}, "prompt")],
    "/detokenize": [({"tokens": [-1]}, "tokens"), ({"tokens": [VOCABULARY]}, "tokens")],
}


@pytest.mark.parametrize(("path", "fields", "param"), [(path, *case) for path in BAD for case in BAD[path]])
def test_a_bad_field_is_named(quick, path, fields, param):
    assert refusal(quick, quick.http.post(path, json=GOOD[path] | fields | {"stream": True}))["param"] == param


def test_an_errors_advice_names_the_dialects_own_field(quick):
    error = refusal(
        quick, quick.http.post(RESPONSES, json={"input": "b" * (CONTEXT - 99), "max_output_tokens": CONTEXT})
    )
    assert error["code"] == "context_length_exceeded" and "lower `max_output_tokens`" in error["message"]
    chat = {"messages": [{"role": "user", "content": "b" * (CONTEXT - 99)}], "max_completion_tokens": CONTEXT}
    assert "lower `max_completion_tokens`" in refusal(quick, quick.http.post(CHAT, json=chat))["message"]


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
        ({"prompt": [5] * (CONTEXT - 1023), "max_tokens": CONTEXT}, CONTEXT - 1023),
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


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES, "/tokenize"])
@settings(max_examples=200)
@given(data=st.data())
def test_no_value_in_any_field_is_a_server_error(quick, path, data):
    (kind,) = [route.body for route in ROUTES if route.path == path]
    name = data.draw(st.sampled_from([name for name in kind.model_fields if name != "ignore_eos"]))
    body = GOOD[path] | {"max_tokens": 2, name: data.draw(anything)}
    assert quick.http.post(path, content=json.dumps(body)).status_code in (200, 400, 404)
