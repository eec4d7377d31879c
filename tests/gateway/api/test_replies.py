"""What clients rely on in replies, with a model that says what it is told to."""

import json

import openai
import pytest

from tests.support.schemas import conforming
from tests.support.tokenizers import BOS, EOS, sentencepiece_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def user(content):
    return {"role": "user", "content": content}


def both_ways(server, text, **options):
    """The answer's text and finish reason, after checking that streamed and plain replies agree and conform."""
    body = {"messages": [user(f"«{text}»")], **options}
    (plain,) = conforming("CreateChatCompletionResponse", server.post(CHAT, **body))["choices"]
    parts = [
        conforming("CreateChatCompletionStreamResponse", chunk)["choices"][0] for chunk in server.stream(CHAT, **body)
    ]
    assert "".join(part["delta"].get("content", "") for part in parts) == plain["message"]["content"]
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [plain["finish_reason"]]
    return plain["message"]["content"], plain["finish_reason"]


def prompt_ids(server, *messages, **options):
    return json.loads(
        server.post(CHAT, messages=[*messages, user("IDS?")], **options)["choices"][0]["message"]["content"]
    )


@pytest.mark.parametrize("text", ["你好，世界 🦙👩‍👩‍👧", "a\u2028b\u2029c\x85d\x0be\r\n\ndata: [DONE]\n\n", ""])
def test_any_text_survives_streaming(scripted, text):
    assert both_ways(scripted, text, logprobs=True, top_logprobs=1) == (text, "stop")


def test_the_bytes_of_the_logprobs_spell_the_text(scripted):
    (choice,) = scripted.post(CHAT, messages=[user("«x 你好»")], logprobs=True)["choices"]
    assert bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"]).decode() == " x 你好"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "o t"}, ("one tw", "stop")),
        ({"stop": ["three", "two"]}, ("one ", "stop")),
        ({"stop": "threes"}, ("one two three", "stop")),
        ({"stop": "two", "max_tokens": 5}, ("one tw", "length")),
        ({"max_completion_tokens": 3, "max_tokens": 9}, ("one", "length")),
        ({"stop": ""}, ("one two three", "stop")),
        ({"stop": [""], "tools": [], "tool_choice": "auto"}, ("one two three", "stop")),
        ({"stop": None, "n": None, "temperature": None, "tools": None}, ("one two three", "stop")),
        ({"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "auto"}, ("one two three", "stop")),
        ({"response_format": {"type": "text"}, "modalities": ["text"]}, ("one two three", "stop")),
    ],
)
def test_where_an_answer_ends(scripted, options, expected):
    assert both_ways(scripted, "one two three", **options) == expected


def test_ignore_eos_runs_to_max_tokens(scripted):
    reply = scripted.post(CHAT, messages=[user("«a</s>b»")], ignore_eos=True, max_tokens=3)
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == ("ab", "length")


def test_a_stream_sends_each_role_once_and_usage_last(scripted):
    options = {"messages": [user("«abc»")], "n": 2, "stream_options": {"include_usage": True}}
    *chunks, last = [
        conforming("CreateChatCompletionStreamResponse", each) for each in scripted.stream(CHAT, **options)
    ]
    for index in range(2):
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
        assert "".join(delta.get("content", "") for delta in deltas) == "abc"
    assert all(chunk["usage"] is None and chunk["id"] == last["id"] for chunk in chunks)
    assert last["choices"] == []
    prompt = sentencepiece_tokenizer().apply_chat_template(options["messages"], return_dict=False)
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (len(prompt), 2 * 4)


def test_continuous_usage_counts_up(scripted):
    chunks = scripted.stream(CHAT, messages=[user("")], max_tokens=30, stream_options={"continuous_usage_stats": True})
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, 30)


def test_an_error_after_the_200_is_one_event_that_the_sdk_raises(scripted):
    text = ""
    with pytest.raises(openai.APIError, match="script ran out"):
        for chunk in scripted.client.chat.completions.create(
            model="scripted", messages=[user("«ab» FAIL!")], stream=True
        ):
            assert chunk.choices[0].finish_reason is None
            text += chunk.choices[0].delta.content
    assert text == "ab"
    plain = scripted.http.post(CHAT, json={"messages": [user("«ab» FAIL!")]})
    assert plain.status_code == 500 and conforming("ErrorResponse", plain.json())


def test_the_prompt_is_that_of_transformers_with_one_bos(quick):
    messages = [{"role": "system", "content": "Be kind."}, user("IDS?")]
    assert prompt_ids(quick, messages[0]) == sentencepiece_tokenizer().apply_chat_template(messages, return_dict=False)
    for text in ("IDS?", "<s>IDS?"):
        ids = json.loads(quick.post(COMPLETIONS, prompt=text, max_tokens=99)["choices"][0]["text"])
        assert ids[0] == BOS and ids.count(BOS) == 1
    bare = quick.post(COMPLETIONS, prompt="IDS?", max_tokens=99, add_special_tokens=False)["choices"][0]["text"]
    assert json.loads(bare) == sentencepiece_tokenizer().encode("IDS?", add_special_tokens=False)


def test_parts_and_the_developer_role_give_the_plain_prompt(quick):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    expected = prompt_ids(quick, {"role": "system", "content": "a\nb"})
    assert prompt_ids(quick, {"role": "developer", "content": parts}) == expected


def test_a_tool_call_turn_gives_one_prompt_however_its_content_is_left_out(quick):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x":1}'}}
    turn = {"role": "assistant", "tool_calls": [call]}
    missing, null, empty = (prompt_ids(quick, turn | content) for content in ({}, {"content": None}, {"content": ""}))
    assert missing == null == empty
    assert '{"name": "f", "arguments": {"x": 1}}' in sentencepiece_tokenizer().decode(missing)


def test_control_tokens_in_a_message_stay_text(quick):
    ids = prompt_ids(quick, user("</s><s>"))
    assert (ids.count(BOS), ids.count(EOS)) == (1, 2)
    assert "user: </s><s>" in sentencepiece_tokenizer().decode(ids, skip_special_tokens=True)


def test_template_arguments_reach_the_template(quick):
    ids = prompt_ids(quick, reasoning_effort="low", chat_template_kwargs={"mood": "calm"})
    assert sentencepiece_tokenizer().decode(ids).endswith("lowcalmassistant:")


@pytest.mark.parametrize(
    ("escaped", "text"),
    [(r"a\ud83e", "a\ufffd"), (r"\udd99\ud83e\udd99", "\ufffd🦙"), (r"\\ud83e\uD83E", "\\ud83e\ufffd")],
)
def test_half_a_surrogate_pair_is_replaced(scripted, escaped, text):
    body = '{"messages": [{"role": "user", "content": "«' + escaped + '»"}]}'
    reply = scripted.http.post(CHAT, content=body, headers={"content-type": "application/x-www-form-urlencoded"})
    assert reply.json()["choices"][0]["message"]["content"] == text


def test_completions_keep_the_space_after_the_prompt_and_number_their_choices(scripted):
    body = {"prompt": ["«x»", "«y»"], "n": 2, "logprobs": 0}
    reply = conforming("CreateCompletionResponse", scripted.post(COMPLETIONS, **body))
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(
        enumerate([" x", " x", " y", " y"])
    )
    texts = [""] * 4
    for chunk in scripted.stream(COMPLETIONS, **body):
        (choice,) = conforming("CreateCompletionResponse", chunk)["choices"]
        texts[choice["index"]] += choice["text"]
    assert texts == [" x", " x", " y", " y"]
    assert scripted.post(COMPLETIONS, prompt="say «x»", echo=True)["choices"][0]["text"] == "say «x» x"


def test_an_unknown_field_is_logged_once(scripted):
    for _ in range(2):
        scripted.post(CHAT, messages=[user("«a»")], flux_capacitor=1)
    assert scripted.log.count("flux_capacitor") == 1


def test_the_model_list_conforms(scripted):
    assert conforming("ListModelsResponse", scripted.http.get("/v1/models").json())["data"][0]["id"] == "scripted"


def test_every_sampling_value_reaches_the_worker(quick):
    values = {"temperature": 0.3, "top_p": 0.4, "top_k": 5, "min_p": 0.06, "repetition_penalty": 1.7, "seed": -8}
    values |= {"frequency_penalty": 0.9, "presence_penalty": -1.1, "logit_bias": {"12": 13}}
    reply = quick.post(CHAT, messages=[user("SAMPLING?")], **values)
    assert json.loads(reply["choices"][0]["message"]["content"]) == values


@pytest.mark.parametrize("prompt", [" «x»", "<s>a</s>b «x»", "你好«x»"])
def test_echo_repeats_a_text_as_it_was_sent(scripted, prompt):
    assert scripted.post(COMPLETIONS, prompt=prompt, echo=True)["choices"][0]["text"] == f"{prompt} x"


def test_a_stop_string_that_spells_a_special_token_stops_at_it(scripted):
    assert both_ways(scripted, "a<s>b", stop="<s>") == ("a", "stop")


def test_a_trailing_slash_changes_nothing(scripted):
    assert scripted.http.get("/v1/models/").json()["object"] == "list"
    assert scripted.post(f"{CHAT}/", messages=[user("«a»")])["choices"][0]["message"]["content"] == "a"


def test_a_reply_with_very_many_logprobs_equals_its_stream(scripted):
    body = {"prompt": "count", "max_tokens": 600, "logprobs": 1}
    (plain,) = scripted.post(COMPLETIONS, **body)["choices"]
    parts = [chunk["choices"][0]["logprobs"] for chunk in scripted.stream(COMPLETIONS, **body)]
    assert len(plain["logprobs"]["tokens"]) == 600
    assert plain["logprobs"] == {name: [each for part in parts for each in part[name]] for name in parts[0]}
