"""/v1/responses, with a model that says what it is told to."""

import json

import openai
import pytest

from gateway.requests.store import ResponseStore, StoredResponse
from tests.support.events import CITY, THINK_SAY_CALL, chat_length, named_events, steps
from tests.support.schemas import conforming
from tests.support.tokenizers import sentencepiece_tokenizer

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "weather", "description": "Now", "parameters": CITY}]
BOB = {"authorization": "Bearer bob-secret"}
TEXT_STEPS = ["output_item.added", "content_part.added", "output_text.delta", "output_text.done", "content_part.done"]


def streamed(server, **body):
    events = [conforming("ResponseStreamEvent", event) for event in named_events(server, PATH, **body)]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def said(item):
    return item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]


def both_ways(server, **body):
    """The plain response and the stream's steps, after checking that they tell the same."""
    plain = conforming("Response", server.post(PATH, **body))
    events = streamed(server, **body)
    last = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == last["output"]
    for item, twin in zip(last["output"], plain["output"], strict=True):
        assert item | {"id": 0, "call_id": 0} == twin | {"id": 0, "call_id": 0}
        assert "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) == said(item)
    assert (last["status"], last["usage"]["output_tokens"]) == (plain["status"], plain["usage"]["output_tokens"])
    return plain, steps(events)


def prompt_of(server, input=(), **body):
    reply = server.post(PATH, input=[*input, {"role": "user", "content": "IDS?"}], **body)
    return json.loads(said(reply["output"][0]))


def chat_prompt(*turns):
    messages = [{"role": role, "content": text} for role, text in [*turns, ("user", "IDS?")]]
    return sentencepiece_tokenizer().apply_chat_template(messages, return_dict=False)


@pytest.mark.parametrize("text", ["你好 🦙", "a\u2028b\x85\n\nevent: error\n\n"])
def test_a_text_and_the_order_of_its_events(quick, text):
    reply, order = both_ways(quick, input=f"«{text}»")
    assert [said(item) for item in reply["output"]] == [text]
    assert order == ["created", "in_progress", *TEXT_STEPS, "output_item.done", "completed"]


def test_reasoning_text_and_calls_are_items_in_turn(qwen):
    reply, order = both_ways(qwen, input=THINK_SAY_CALL, tools=TOOLS)
    assert [(item["type"], said(item)) for item in reply["output"]] == [
        ("reasoning", "Two cities."),
        ("message", "I'll look."),
        ("function_call", '{"city": "北京"}'),
        ("function_call", '{"city": "Oslo"}'),
    ]
    text = [*TEXT_STEPS, "output_item.done"]
    thought = [step.replace("output_text", "reasoning_text") for step in text]
    call = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]
    assert order == ["created", "in_progress", *thought, *text, *call, *call, "completed"]
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] > len("Two cities.")


def test_items_go_back_in_as_they_came_out_or_from_the_store(qwen):
    first = qwen.post(PATH, input=THINK_SAY_CALL, tools=TOOLS)
    results = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": "hot"} for item in first["output"][2:]
    ]
    whole = {"input": [{"role": "user", "content": THINK_SAY_CALL}, *first["output"], *results]}
    for body in (whole, {"input": results, "previous_response_id": first["id"]}):
        usage = qwen.post(PATH, tools=TOOLS, max_output_tokens=1, **body)["usage"]
        assert usage["input_tokens"] == chat_length(qwen, ["hot", "hot"])


@pytest.mark.parametrize(
    "choice",
    [
        "none",
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_a_tool_choice_is_taken_and_comes_back(qwen, choice):
    reply, _ = both_ways(qwen, input=THINK_SAY_CALL.replace("I'll look.\n", ""), tools=TOOLS, tool_choice=choice)
    assert reply["tool_choice"] == choice
    assert any(item["type"] == "function_call" for item in reply["output"]) == (choice != "none")


def test_an_empty_answer_is_an_empty_message(quick):
    assert [said(item) for item in both_ways(quick, input="«»")[0]["output"]] == [""]


def test_an_answer_that_is_cut_short(quick):
    reply, order = both_ways(quick, input="«one two»", max_output_tokens=3)
    assert (order[-1], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [(said(item), item["status"]) for item in reply["output"]] == [("one", "incomplete")]
    assert reply["usage"]["total_tokens"] - reply["usage"]["input_tokens"] == reply["usage"]["output_tokens"] == 3


def test_logprobs_spell_the_text(quick):
    reply, _ = both_ways(quick, input="«x 你好»", include=["message.output_text.logprobs"], top_logprobs=1)
    logprobs = reply["output"][0]["content"][0]["logprobs"]
    assert bytes(byte for entry in logprobs for byte in entry["bytes"]).decode() == " x 你好"


def test_logprobs_leave_out_reasoning_and_calls(qwen):
    reply, _ = both_ways(qwen, input=THINK_SAY_CALL, tools=TOOLS, top_logprobs=1)
    assert "".join(entry["token"] for entry in reply["output"][1]["content"][0]["logprobs"]).strip() == "I'll look."


def test_ignore_eos_runs_to_the_limit(quick):
    body = {"input": "«»", "max_output_tokens": 1}
    assert [quick.post(PATH, ignore_eos=on, **body)["status"] for on in (False, True)] == ["completed", "incomplete"]


def test_an_error_after_the_200(quick):
    events = streamed(quick, input="«ab» FAIL!")
    assert steps(events)[-3:] == ["output_text.delta", "error", "failed"]
    assert events[-2]["code"] == "generation_failed"
    with pytest.raises(openai.APIError, match="script ran out"):
        list(quick.client.responses.create(input="«ab» FAIL!", stream=True))


def test_the_prompt_is_that_of_the_chat(quick):
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "b"}, {"type": "input_text", "text": "c"}]},
        {"type": "message", "role": "user", "content": "d"},
        {"type": "message", "role": "assistant", "id": "x", "content": [{"type": "output_text", "text": "e"}]},
    ]
    expected = chat_prompt(("system", "a\nb\nc"), ("user", "d"), ("assistant", "e"))
    assert prompt_of(quick, items, instructions="a") == expected


def test_sampling_values_reach_the_worker_and_come_back(quick):
    values = {"temperature": 0.3, "top_p": 0.4, "top_k": 5, "min_p": 0.06, "repetition_penalty": 1.7, "seed": -8}
    values |= {"frequency_penalty": 0.9, "presence_penalty": -1.1}
    reply = quick.post(PATH, input="SAMPLING?", metadata={"a": "b"}, **values)
    assert json.loads(said(reply["output"][0])) == values | {"logit_bias": {}}
    assert (reply["temperature"], reply["top_p"], reply["metadata"]) == (0.3, 0.4, {"a": "b"})


def test_a_chain_keeps_its_turns_and_drops_its_instructions(quick):
    first = quick.post(PATH, input="a", instructions="old", max_output_tokens=1)
    second = streamed(quick, input="b", previous_response_id=first["id"], max_output_tokens=3)[-1]["response"]
    quick.client.responses.delete(first["id"])
    turns = [("user", "a"), ("assistant", said(first["output"][0])), ("user", "b")]
    expected = chat_prompt(("system", "new"), *turns, ("assistant", said(second["output"][0])))
    assert prompt_of(quick, previous_response_id=second["id"], instructions="new") == expected


def test_an_item_can_be_named_by_its_id(quick):
    (item,) = quick.post(PATH, input="«said»")["output"]
    for reference in ({"type": "item_reference", "id": item["id"]}, {"id": item["id"]}):
        assert prompt_of(quick, [reference]) == chat_prompt(("assistant", "said"))


def test_a_stored_response_is_its_keys_alone_until_it_is_deleted(quick):
    reply = quick.post(PATH, input="«a»")
    url = f"{PATH}/{reply['id']}"

    def statuses(headers):
        follow = quick.http.post(PATH, json={"input": "«b»", "previous_response_id": reply["id"]}, headers=headers)
        refer = quick.http.post(
            PATH, json={"input": [{"id": reply["output"][0]["id"]}], "max_output_tokens": 1}, headers=headers
        )
        rest = (quick.http.get(url, headers=headers), quick.http.delete(url, headers=headers))
        return [each.status_code for each in (follow, refer, *rest)]

    assert statuses(BOB) == [400, 400, 404, 404]
    assert quick.http.get(url).json() == reply
    assert statuses({}) == [200] * 4
    assert statuses({}) == [400, 400, 404, 404]


def test_nothing_is_kept_without_store(quick):
    reply = quick.client.responses.create(input="«a»", store=False)
    with pytest.raises(openai.NotFoundError):
        quick.client.responses.retrieve(reply.id)


def test_references_cannot_make_a_request_larger_than_the_limit(quick):
    (item,) = quick.post(PATH, input="count", max_output_tokens=1000)["output"]
    assert quick.http.post(PATH, json={"input": [{"id": item["id"]}] * 10_000}).status_code == 413


def entry(size):
    return StoredResponse(b"x" * size, (), ())


@pytest.mark.parametrize("limit", [{"max_count": 3}, {"max_bytes": 3500}])
def test_a_full_store_drops_the_least_used_of_the_key_that_holds_most(limit):
    store = ResponseStore(**limit)
    store.put("ann", "old", entry(1000))
    for number in range(10):
        assert store.put("bob", str(number), entry(1000))
        store.get("bob", "0")
    assert store.get("ann", "old")
    assert [number for number in range(10) if store.get("bob", str(number))] == [0, 9]


def test_a_response_larger_than_the_store_evicts_nothing():
    store = ResponseStore(max_bytes=2000)
    assert store.put("ann", "small", entry(1000)) and not store.put("ann", "large", entry(3000))
    assert store.get("ann", "small") and not store.get("ann", "large")
