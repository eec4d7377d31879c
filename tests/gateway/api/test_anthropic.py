"""/v1/messages through Anthropic's SDK, with a model that says what it is told to."""

import json

import anthropic
import pytest

from tests.support.events import CITY, THINK_SAY_CALL, chat_length, named_events, steps
from tests.support.tokenizers import sentencepiece_tokenizer

THINKING = {"type": "enabled", "budget_tokens": 1024}
BLOCK_STEPS = ["content_block_start", "content_block_delta", "content_block_stop"]


def connect(server, key="ann-secret"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def client(quick):
    with connect(quick) as client:
        yield client


def ask(text, earlier=(), **options):
    return {
        "model": "scripted",
        "max_tokens": 2000,
        "messages": [*earlier, {"role": "user", "content": text}],
    } | options


def both_ways(client, body):
    def gist(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    plain = client.messages.create(**body)
    with client.messages.stream(**body) as stream:
        assert gist(stream.get_final_message()) == gist(plain)
    return plain


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("你好 🦙\u2028\n\n", {}, ("你好 🦙\u2028\n\n", "end_turn", None)),
        ("", {}, ("", "end_turn", None)),
        ("one two", {"max_tokens": 3}, ("one", "max_tokens", None)),
        ("one two three", {"stop_sequences": ["three", "o t"]}, ("one tw", "stop_sequence", "o t")),
    ],
)
def test_where_an_answer_ends(client, text, options, expected):
    message = both_ways(client, ask(f"«{text}»", **options))
    assert (*(block.text for block in message.content), message.stop_reason, message.stop_sequence) == expected


def test_the_order_of_events(quick):
    events = named_events(quick, "/v1/messages", **ask("«abc»"))
    assert steps(events) == ["message_start", *BLOCK_STEPS, "message_delta", "message_stop"]


def test_thinking_text_and_calls_come_out_as_blocks_and_go_back_in(qwen):
    options = {"tools": [{"name": "weather", "description": "Now", "input_schema": CITY}], "thinking": THINKING}
    with connect(qwen) as client:
        message = both_ways(client, ask(THINK_SAY_CALL, **options))
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Two cities.", "I'll look.", "tool_use")
        assert [(call.name, call.input) for call in calls] == [("weather", {"city": city}) for city in ("北京", "Oslo")]
        results = [
            {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "hot"}]},
            {"type": "tool_result", "tool_use_id": calls[1].id, "content": "down", "is_error": True},
        ]
        messages = [
            {"role": "user", "content": THINK_SAY_CALL},
            message.to_param(),
            {"role": "user", "content": results},
        ]
        for thinks, thinking in ((True, THINKING), (False, anthropic.omit)):
            count = client.messages.count_tokens(
                model="scripted", messages=messages, **options | {"thinking": thinking}
            )
            expected = chat_length(qwen, ["hot", "Error: down"], chat_template_kwargs={"enable_thinking": thinks})
            assert count.input_tokens == expected


def test_a_result_can_tell_its_failure_by_its_status(qwen):
    def count(**fields):
        result = {"type": "tool_result", "tool_use_id": "a", "content": "down", **fields}
        messages = [{"role": "user", "content": "Hi"}, {"role": "user", "content": [result]}]
        return qwen.http.post("/v1/messages/count_tokens", json={"messages": messages}).json()

    assert count(status="failed") == count(content="Error: down") != count(status="completed") == count()
    assert count(status="running")["error"]["param"] == "messages[1].content[0].status"


def test_a_call_keeps_a_number_that_no_float_holds(qwen):
    text = '«<tool_call>\n{"name": "f", "arguments": {"x": 1e999}}\n</tool_call>»'
    reply = qwen.http.post("/v1/messages", json=ask(text, tools=[{"name": "f", "input_schema": {"type": "object"}}]))
    assert '"input":{"x": 1e999}' in reply.text


def test_omitted_thinking_is_counted_and_not_shown(qwen):
    with connect(qwen) as client:
        message = both_ways(client, ask("«<think>a</think>b»", thinking=THINKING | {"display": "omitted"}))
    assert [block.text for block in message.content] == ["b"]
    assert message.usage.output_tokens_details.thinking_tokens == 3


def test_the_prompt_is_that_of_the_chat_and_is_counted(client):
    system = [{"type": "text", "text": "a" * 40, "cache_control": {"type": "ephemeral"}}, {"type": "text", "text": "b"}]
    earlier = [{"role": "user", "content": "c"}, {"role": "assistant", "content": [{"type": "text", "text": "d"}]}]
    body = ask("IDS?", [*earlier, {"role": "user", "content": "e"}], system=system)
    turns = [("system", "a" * 40 + "\nb"), ("user", "c"), ("assistant", "d"), ("user", "e\nIDS?")]
    chat = [{"role": role, "content": text} for role, text in turns]
    expected = sentencepiece_tokenizer().apply_chat_template(chat, return_dict=False)
    assert json.loads(both_ways(client, body).content[0].text) == expected
    usage = client.messages.create(**body).usage
    assert usage.cache_read_input_tokens > 0
    del body["max_tokens"]
    counted = client.messages.count_tokens(**body).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens == len(expected)


@pytest.mark.parametrize(
    ("key", "body", "raised", "kind", "words"),
    [
        ("wrong", ask("a"), anthropic.AuthenticationError, "authentication_error", "API key"),
        ("ann-secret", ask("a", model="other"), anthropic.NotFoundError, "not_found_error", "scripted"),
        ("ann-secret", ask("b" * 5000), anthropic.BadRequestError, "invalid_request_error", "prompt is too long"),
        ("ann-secret", ask("«ab» FAIL!"), anthropic.InternalServerError, "api_error", "ran out"),
        ("ann-secret", ask("«ab» FAIL!", stream=True), anthropic.APIStatusError, "api_error", "ran out"),
    ],
)
def test_errors_have_anthropics_form(quick, key, body, raised, kind, words):
    with connect(quick, key) as client, pytest.raises(raised, match=words) as caught:
        list(client.messages.create(**body))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
