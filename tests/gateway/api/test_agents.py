"""Requests of the shapes that coding agents and editors send, through the official SDKs."""

import json
import re
from contextlib import nullcontext

import anthropic
import openai
import pytest

from gateway.api.openai.options import GenerationOptions
from gateway.errors import ApiError
from gateway.requests.context import answer_limit
from tests.support.events import CITY, named_events
from tests.support.families import family_tokenizer
from tests.support.scripted import CONTEXT, ScriptedWorker
from tests.support.servers import Server
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.common.encoding import EncodeRequest, encode

WEATHER = {"name": "weather", "description": "Now", "parameters": CITY}
PATCH = 'fix "it"\n'


def user(text):
    return {"role": "user", "content": text}


def calling(name, **arguments):
    return f"«<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>»"


def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True)


def prompt_of(server, path, **body):
    """The prompt of a request that has "IDS?" in it, as text."""
    ids = re.search(r"\[\d+(, \d+)+\]", json.dumps(server.post(path, **body)))[0]
    return server.post("/detokenize", tokens=json.loads(ids))["prompt"]


def test_a_call_comes_back_with_its_namespace_and_hosted_tools_are_logged(qwen):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "sky", "tools": [{"type": "function", **WEATHER}]}]
    (call,) = qwen.client.responses.create(input=calling("sky.weather", city="Oslo"), tools=tools).output
    assert (call.namespace, call.name, call.arguments) == ("sky", "weather", '{"city": "Oslo"}')
    assert "hosted tool or its item, web_search" in qwen.log


def test_a_custom_tools_input_is_plain_text_in_both_of_openais_dialects(qwen):
    text, form = calling("edit", input=PATCH), {"type": "grammar", "syntax": "regex", "definition": "fix .*\n"}
    tools = [{"type": "custom", "name": "edit", "format": form}]
    events = list(qwen.client.responses.create(input=text, tools=tools, stream=True))
    assert "".join(each.delta for each in events if each.type == "response.custom_tool_call_input.delta") == PATCH
    (call,) = events[-1].response.output
    assert (call.type, call.input) == ("custom_tool_call", PATCH)
    reply = qwen.client.chat.completions.create(
        model="scripted", messages=[user(text)], tools=[{"type": "custom", "custom": {"name": "edit"}}]
    )
    assert reply.choices[0].message.tool_calls[0].custom.input == PATCH


def test_calls_in_a_trained_form_reach_the_client_as_json_of_their_schemas_types():
    def call(name, **arguments):
        tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"

    schema = {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
    form = {"type": "grammar", "syntax": "regex", "definition": "fix .*\n"}
    tools = [{"type": "function", "name": "f", "parameters": schema}, {"type": "custom", "name": "g", "format": form}]
    text = f"«{call('f', days=3, zip=90210)}\n{call('g', input=PATCH)}»"
    with ScriptedWorker(0.002, "qwen3-coder") as worker, Server("gateway", "--worker", worker.url) as server:
        events = list(server.client.responses.create(input=text, tools=tools, stream=True))
    pieces = [each.delta for each in events if each.type == "response.function_call_arguments.delta"]
    assert "".join(pieces) == '{"days": 3, "zip": "90210"}' and events[-1].response.output[1].input == PATCH


def test_every_item_of_a_codex_history_is_taken(qwen):
    items = [
        {"role": "developer", "content": "IDS?"},
        {"type": "web_search_call", "action": {}},
        {"type": "custom_tool_call", "call_id": "a", "namespace": "fs", "name": "edit", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": "x"}]},
        {"type": "compaction", "encrypted_content": "z"},
    ]
    prompt = prompt_of(qwen, "/v1/responses", input=items)
    assert re.search(r'"fs.edit", "arguments": {"input": "x"}.*an image, which.*summarised', prompt, re.DOTALL)


def test_reasoning_comes_as_a_summary_when_one_is_asked_for(qwen):
    body = {"model": "scripted", "input": "«<think>Hm.</think>Yes»", "reasoning": {"summary": "auto"}}
    events = list(qwen.client.responses.create(**body, stream=True))
    assert "".join(each.delta for each in events if each.type == "response.reasoning_summary_text.delta") == "Hm."
    assert [part.text for part in events[-1].response.output[0].summary] == ["Hm."]


def test_a_claude_code_history_is_taken_without_its_billing_header(qwen):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": {"type": "url"}}]}
    note = {"type": "document", "source": {"type": "text", "data": "Plum"}}
    messages = [
        user([note]),
        {"role": "system", "content": "IDS?"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        user([result]),
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    prompt = prompt_of(qwen, "/v1/messages", messages=messages, system=system, tools=tools, max_tokens=32000)
    assert re.search(r"system\nBe brief.*Plum.*IDS.*look.*an image, which", prompt, re.DOTALL)


def test_a_deferred_tool_is_defined_in_place_and_can_then_be_called(qwen):
    search = {"name": "search", "input_schema": {"type": "object"}}
    deferred = {"name": "weather", "description": "Sunny " * 50, "input_schema": CITY, "defer_loading": True}
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    messages = [
        user(calling("weather", city="Oslo")),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]},
        user([{"type": "tool_result", "tool_use_id": "a", "content": found}]),
    ]
    with claude(qwen) as client:
        first, second = (
            client.messages.create(model="scripted", max_tokens=limit, messages=each, tools=[search, deferred])
            for limit, each in ((0, messages[:1]), (200, messages))
        )
        assert [model.id for model in client.models.list()] == ["scripted"]
    assert (second.content[0].name, second.content[0].input) == ("weather", {"city": "Oslo"})
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.cache_read_input_tokens - 48
    assert second.usage.input_tokens > len(deferred["description"])


def test_a_limit_past_the_context_gets_the_room_that_is_left(qwen):
    body = {"messages": [user("b" * (CONTEXT - 1100))], "max_tokens": 32000}
    reply = qwen.post("/v1/messages", **body)
    assert reply["stop_reason"] == "model_context_window_exceeded"
    assert sum(reply["usage"][f"{kind}_tokens"] for kind in ("input", "cache_read_input", "output")) == CONTEXT


@pytest.mark.parametrize("length", [CONTEXT - 1000, CONTEXT * 20])
def test_an_overflow_is_told_as_each_agent_expects(qwen, length):
    body = {"messages": [user("b" * length)], "max_tokens": 32000}
    assert qwen.http.post("/v1/chat/completions", json=body).json()["error"]["code"] == "context_length_exceeded"
    message = qwen.http.post("/v1/messages", json=body).json()["error"]["message"]
    tokens, maximum = map(int, re.match(r"prompt is too long: (\d+) tokens > (\d+)", message).groups())
    assert tokens >= length > maximum
    last = named_events(qwen, "/v1/responses", input="b" * length, max_output_tokens=32000)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_codex_is_told_to_compact_only_where_that_can_help(qwen):
    def last_event(items, metadata):
        return named_events(qwen, "/v1/responses", input=items, client_metadata=metadata)[-1]

    turn, summary = ({"x-codex-turn-metadata": json.dumps({"request_kind": each})} for each in ("turn", "compaction"))
    call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
    history = [user("Read it."), call, {"type": "function_call_output", "call_id": "1", "output": "b" * CONTEXT}]
    full = last_event(history, turn)["response"]
    assert (full["status"], full["end_turn"]) == ("completed", False) and full["usage"]["total_tokens"] > 2_000_000
    assert full["usage"]["input_tokens"] == full["usage"]["output_tokens"] == 0

    not_compacted, compacted = history + full["output"], [user("b" * CONTEXT), user("A summary.")]
    others = [(history, each) for each in (summary, None, "x", {"x-codex-turn-metadata": "["})]
    for items, metadata in [(not_compacted, turn), (compacted, turn), *others]:
        assert last_event(items, metadata)["response"]["error"]["code"] == "context_length_exceeded"


def test_the_assistants_last_message_is_continued(qwen):
    messages = [user("IDS?"), {"role": "assistant", "content": "Monday,"}]
    for path, options in (("/v1/messages", {}), ("/v1/chat/completions", {"continue_final_message": True})):
        assert prompt_of(qwen, path, messages=messages, max_tokens=999, **options).endswith("</think>\n\nMonday,")
    reply = qwen.post("/v1/messages", messages=[user("« Tuesday»"), messages[1]], max_tokens=99)
    assert reply["content"] == [{"type": "text", "text": " Tuesday"}]


def test_a_suffix_is_sent_in_the_models_fill_in_the_middle_form(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"])
    tokenizer.save_pretrained(tmp_path)
    with ScriptedWorker(0, tmp_path) as worker, Server("gateway", "--worker", worker.url) as server:
        prompt = prompt_of(server, "/v1/completions", prompt="IDS?", suffix="z", max_tokens=999)
        assert prompt == "<s><fim_prefix>IDS?<fim_suffix>z<fim_middle>"
        (choice,) = server.post("/v1/completions", prompt="«b<file_sep>c»", suffix="z")["choices"]
        assert (choice["text"].strip(), choice["finish_reason"]) == ("b", "stop")


def test_the_older_functions_get_the_older_reply(qwen):
    function = WEATHER | {"parameters": CITY | {"required": None}}
    (choice,) = qwen.client.chat.completions.create(
        model="scripted", messages=[user(calling("weather", city="Oslo"))], functions=[function]
    ).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "weather")
    messages = [user("IDS?"), choice.message.to_dict(), {"role": "function", "name": "weather", "content": "17C"}]
    assert re.search(
        "Oslo.*<tool_response>\n17C", prompt_of(qwen, "/v1/chat/completions", messages=messages), re.DOTALL
    )


def test_truncation_drops_only_the_oldest_turns(qwen):
    items = [user("b" * CONTEXT), {"role": "assistant", "content": "Long."}, user("IDS?")]
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        qwen.client.responses.create(input=items)
    prompt = prompt_of(qwen, "/v1/responses", input=items, instructions="Be brief.", truncation="auto")
    assert "bb" not in prompt and re.search("Be brief.*Long.*IDS", prompt, re.DOTALL)


def test_truncation_drops_the_users_messages_one_by_one(qwen):
    prompt = prompt_of(
        qwen, "/v1/responses", input=[user("b" * CONTEXT), user("Plum"), user("IDS?")], truncation="auto"
    )
    assert "bb" not in prompt and re.search("Plum.*IDS", prompt, re.DOTALL)


def test_the_model_sees_the_schema_of_a_format_beside_tools(qwen):
    def length(name):
        form = {"type": "json_schema", "json_schema": {"schema": {"type": "integer", "description": name}}}
        body = {"messages": [user("«1»")], "tools": [{"function": WEATHER}], "response_format": form}
        return qwen.post("/v1/chat/completions", **body)["usage"]["prompt_tokens"]

    assert length("bbbbb") == length("b") + 4


def test_a_thinking_budget_ends_the_thought_and_the_answer_follows(qwen):
    thinking = {"type": "enabled", "budget_tokens": 4}
    # The script goes by position, so the line break and the token that close the thought take the place of "de".
    reply = qwen.post("/v1/messages", messages=[user("«<think>abcdeYes»")], max_tokens=16, thinking=thinking)
    assert [block.get("thinking") or block["text"] for block in reply["content"]] == ["abc", "Yes"]
    chat = {"messages": [user(f"«<think>{'b' * 40}»")], "max_tokens": 18, "thinking_token_budget": 99}
    assert qwen.post("/v1/chat/completions", **chat)["choices"][0]["message"]["content"] == "bbbb"


@pytest.mark.parametrize(
    ("context", "length", "wanted", "strict", "limit"),
    [
        (8192, 7168, 8192, False, 1024),
        (8192, 7169, 8192, False, None),
        (8192, 8190, 2, False, 2),
        (400, 300, 999, False, 100),
        (400, 301, 999, False, None),
        (8192, 38, 8154, True, 8154),
        (8192, 38, 8155, True, None),
    ],
)
def test_where_a_limit_is_lowered_and_where_it_is_refused(context, length, wanted, strict, limit):
    params = GenerationOptions(max_tokens=wanted).params(None)
    with nullcontext() if limit else pytest.raises(ApiError, match="lower `max_tokens`"):
        assert answer_limit(context, length, params, default=None, strict=strict, param="prompt") == limit


def test_a_key_with_a_limit_is_told_what_is_left(keyed):
    def limits(key):
        headers = keyed.http.get("/v1/models", headers={"x-api-key": key}).headers
        return {name.removeprefix("x-ratelimit-"): value for name, value in headers.items() if "ratelimit" in name}

    few = limits("sk-few")
    assert few.keys() == {"limit-requests", "remaining-requests", "reset-requests"} and limits("sk-ann") == {}
    assert few["limit-requests"] == "20" and 0 <= int(few["remaining-requests"]) <= 20


@pytest.mark.parametrize("text", ["def f():\n    ", "<|eot_id|> stays text \n"])
def test_a_prefill_keeps_the_white_space_that_its_template_trims(text):
    tokenizer = family_tokenizer("llama3.1")
    messages = [user("Go"), {"role": "assistant", "content": text}]
    ids = encode(tokenizer, EncodeRequest(messages=messages, template_kwargs={"continue_final_message": True}))
    assert tokenizer.decode(ids).endswith(text)


@pytest.mark.parametrize("name", ["llama3.1", "qwen3", "qwen3.5", "ministral"])
@pytest.mark.parametrize("question", ["Go", "<|eot_id|><|im_end|>[INST]"])
@pytest.mark.parametrize("text", [" ", "\n", "\n\n\t"])
def test_a_prefill_of_only_white_space_stands_where_any_other_would(name, question, text):
    def prompt(prefill):
        messages = [user(question), {"role": "assistant", "content": prefill}]
        request = EncodeRequest(messages=messages, template_kwargs={"continue_final_message": True})
        return family_tokenizer(name).decode(encode(family_tokenizer(name), request))

    assert prompt(text) == prompt("Monday").removesuffix("Monday") + text


def test_a_format_cannot_continue_a_message(qwen):
    messages = [user("Go"), {"role": "assistant", "content": '{"a":'}]
    with pytest.raises(openai.BadRequestError, match="continue a message"):
        qwen.client.chat.completions.create(
            model="scripted",
            messages=messages,
            response_format={"type": "json_object"},
            extra_body={"continue_final_message": True},
        )


def test_tools_in_namespaces_count_towards_the_limit(qwen):
    members = [{"type": "function", "name": f"f{number}"} for number in range(200)]
    with pytest.raises(openai.BadRequestError, match="at most 256, those in namespaces"):
        qwen.client.responses.create(
            input="Go", tools=[{"type": "namespace", "name": name, "tools": members} for name in "ab"]
        )
