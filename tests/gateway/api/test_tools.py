"""Tools and reasoning over HTTP, with Qwen3's template and a model that says what it is told to."""

import json

import pytest

from tests.support.events import CITY
from tests.support.schemas import conforming

CHAT = "/v1/chat/completions"


def tool(name="weather", parameters=CITY, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def saying(text):
    return [{"role": "user", "content": f"«{text}»"}]


def both_ways(server, text, **options):
    """The reasoning, content, calls and finish reason, on which conforming streamed and plain replies agree."""
    body = {"messages": saying(text), **options}
    (plain,) = conforming("CreateChatCompletionResponse", server.post(CHAT, **body))["choices"]
    message = plain["message"]
    calls = [(each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls", [])]
    choices = [
        conforming("CreateChatCompletionStreamResponse", each)["choices"][0] for each in server.stream(CHAT, **body)
    ]
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + [plain["finish_reason"]]
    for key in ("role", "content", "reasoning", "reasoning_content"):
        assert "".join(choice["delta"].get(key, "") for choice in choices) == (message.get(key) or "")
    streamed, ids = [], set()
    for piece in (piece for choice in choices for piece in choice["delta"].get("tool_calls", [])):
        if piece["index"] == len(streamed):
            streamed.append((piece["function"]["name"], piece["function"]["arguments"]))
            ids.add(piece["id"])
        else:
            assert piece == {"index": len(streamed) - 1, "function": {"arguments": piece["function"]["arguments"]}}
            streamed[-1] = (streamed[-1][0], streamed[-1][1] + piece["function"]["arguments"])
    assert streamed == calls and len(ids) == len(calls)
    assert message.get("reasoning") == message.get("reasoning_content")
    return message.get("reasoning"), message["content"], calls, plain["finish_reason"]


def test_reasoning_text_and_parallel_calls(qwen):
    text = f"<think>\nTwo cities.\n</think>\n\nI'll look.\n{call('北京')}\n{call('Oslo')}"
    calls = [("weather", '{"city": "北京"}'), ("weather", '{"city": "Oslo"}')]
    assert both_ways(qwen, text, tools=[tool()]) == ("Two cities.", "I'll look.", calls, "tool_calls")


def test_a_call_alone_has_null_content_and_its_arguments_stream(qwen):
    assert both_ways(qwen, call("Oslo"), tools=[tool()], logprobs=True)[1] is None
    chunks = qwen.stream(CHAT, messages=saying(call("Oslo" * 100)), tools=[tool()])
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks) > 2


def test_a_call_that_is_cut_ends_in_length(qwen):
    _, _, [(_, arguments)], finish = both_ways(qwen, call("Oslo" * 20), tools=[tool()], max_tokens=60)
    assert finish == "length" and arguments.startswith('{"city": "Oslo')


def test_without_tools_a_call_is_text(qwen):
    assert both_ways(qwen, call("Oslo")) == (None, call("Oslo"), [], "stop")


def test_stop_strings_end_only_the_content(qwen):
    assert both_ways(qwen, "<think>a b</think>c d", stop=" ") == ("a b", "c", [], "stop")
    assert both_ways(qwen, f"O{call('Oslo')}", tools=[tool()], stop="Os")[1:] == (
        "O",
        [("weather", '{"city": "Oslo"}')],
        "tool_calls",
    )
    assert both_ways(qwen, f"ab{call('Oslo')}", tools=[tool()], stop="b") == (None, "a", [], "stop")


def test_usage_counts_the_reasoning(qwen):
    usage = qwen.post(CHAT, messages=saying("<think>abc</think>de"))["usage"]
    assert (usage["completion_tokens_details"]["reasoning_tokens"], usage["completion_tokens"]) == (5, 8)


@pytest.mark.parametrize("off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_thinking_can_be_turned_off(qwen, off):
    assert both_ways(qwen, "<think>a</think>b", **off) == (None, "<think>a</think>b", [], "stop")


@pytest.mark.parametrize(
    "outputs",
    [
        {"regex": "<think>[a-z]+</think>[0-9]"},
        {"choice": ["<think>a</think>1", "<think>b</think>2"]},
        {"grammar": 'root ::= "<think>" [a-z]+ "</think>" [0-9]'},
        {"grammar": 'start: "<think>" /[a-z]+/ "</think>" /[0-9]/'},
    ],
)
def test_a_format_that_spells_out_the_thought_covers_the_whole_answer(qwen, outputs):
    assert both_ways(qwen, "<think>a</think>1", structured_outputs=outputs) == (None, "<think>a</think>1", [], "stop")


def test_a_format_leaves_the_thought_before_a_required_call_alone(qwen):
    options = {"tools": [tool()], "tool_choice": "required", "structured_outputs": {"regex": "<think>a</think>1"}}
    reasoning, _, calls, _ = both_ways(qwen, f"<think>b</think>\n\n{call('Oslo')}", **options)
    assert (reasoning, calls) == ("b", [("weather", '{"city": "Oslo"}')])


@pytest.mark.parametrize("outputs", [{"regex": ".{1,20}"}, {"choice": ["<think>", "1"]}])
def test_a_format_that_only_might_begin_like_a_thought_follows_the_reasoning(qwen, outputs):
    assert both_ways(qwen, "<think>a</think>\n\n1", structured_outputs=outputs) == ("a", "1", [], "stop")


def test_the_sdk_assembles_streamed_calls_for_each_choice(qwen):
    body = {"model": "scripted", "messages": saying(f"{call('A')}\n{call('B')}"), "tools": [tool(strict=True)], "n": 2}
    with qwen.client.chat.completions.stream(**body) as stream:
        choices = stream.get_final_completion().choices
    parsed = [[each.function.parsed_arguments for each in choice.message.tool_calls] for choice in choices]
    assert parsed == [[{"city": "A"}, {"city": "B"}]] * 2


def nested(depth):
    return json.loads('{"properties": {"a": ' * depth + "{}" + "}}" * depth)


UNIQUE = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
NONE_ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}}
PARAMETERS = "tools[0].function.parameters"


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"tools": [], "tool_choice": "required"}, "tool_choice", "no tool to call"),
        ({"tool_choice": named("weather")}, "tool_choice", "not in `tools`"),
        ({"tools": [tool()], "tool_choice": named("other")}, "tool_choice", "'other'"),
        ({"tools": [tool()], "tool_choice": "any"}, "tool_choice", '"required"'),
        ({"tools": [tool()], "tool_choice": {"type": "function"}}, "tool_choice", '"name"'),
        ({"tools": [tool()], "tool_choice": NONE_ALLOWED}, "tool_choice", "no tool to call"),
        ({"tools": [tool(), tool()]}, "tools", "two tools are named"),
        ({"tools": [tool(f"t{at}") for at in range(257)]}, "tools", "256"),
        ({"tools": [tool(description="a" * 2**20)]}, "tools", "limit"),
        ({"tools": [tool(description="a" * 5000)]}, "messages", "maximum context length is"),
        ({"tools": [tool(parameters=nested(50))]}, PARAMETERS, "nested"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name", "pattern"),
        ({"tools": [tool("a\n")]}, "tools[0].function.name", "pattern"),
        ({"tools": [{"type": "custom"}]}, "tools[0]", "needs `custom`"),
        ({"tools": [tool(parameters={"type": "string"})]}, PARAMETERS, "object"),
        ({"tools": [tool(parameters=UNIQUE, strict=True)]}, PARAMETERS, "uniqueItems"),
        ({"tools": [tool(parameters={"properties": {"a": {"$ref": "#/nowhere"}}})]}, PARAMETERS, "$ref"),
        ({"functions": [{"name": "a"}], "tools": [tool()]}, "functions", "only one"),
        ({"function_call": {"name": "a"}}, "function_call", "not in `functions`"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "use `tools`"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop", "cut short"),
        ({"tools": [tool()], "tool_choice": "required", "stop_token_ids": [1]}, "stop_token_ids", "cut short a call"),
        ({"messages": [{"role": "assistant", "function_call": {}}]}, "messages[0].function_call.name", "required"),
    ],
)
def test_what_is_refused(qwen, options, param, words):
    reply = qwen.http.post(CHAT, json={"messages": saying("a"), "stream": True, **options})
    error = conforming("ErrorResponse", reply.json())["error"]
    assert (reply.status_code, error["param"]) == (400, param) and words in error["message"]


def test_a_tool_that_is_not_strict_is_served_and_its_unenforced_keyword_is_logged_once(qwen):
    assert both_ways(qwen, "a", tools=[tool("tagger", UNIQUE)])[1] == "a"
    assert qwen.log.count("'tagger' are not held to uniqueItems") == 1
