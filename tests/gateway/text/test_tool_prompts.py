"""Which forms a template is found to have, and what a chat with tools becomes in it."""

import asyncio
import json
import logging

import pytest
from jsonschema import Draft202012Validator

from gateway.api.openai.messages import Message
from gateway.api.openai.tools import Function
from gateway.errors import ApiError
from gateway.text.tokenizer import Tokenizer
from gateway.text.turns.history import fit
from gateway.text.turns.layout import thinking_after
from tests.support.families import FAMILIES, family_tokenizer
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.checkpoint.tokenizer import describe
from workers.common.encoding import EncodeError, encode
from workers.common.settings import ModelSettings
from workers.protocol.messages import EncodeRequest

every_family = pytest.mark.parametrize("name", [*FAMILIES, "no tools"])
USER = {"role": "user", "content": "Hi"}


def served(tokenizer):
    return Tokenizer(describe(tokenizer, ModelSettings()), len(tokenizer), None)


def style_of(tokenizer):
    tokenizer = served(tokenizer)
    return tokenizer.style, tokenizer.vocabulary


def prompt(tokenizer, messages, functions=({"name": "ping"},)):
    messages = [Message.model_validate(message).for_template() for message in messages]
    tools = [Function.model_validate(function).spec.for_template() for function in functions]
    tokenizer = served(tokenizer)
    messages, arguments = fit(tokenizer.style, messages, tools)
    return encode(tokenizer.local, EncodeRequest(messages=messages, template_kwargs=arguments))


def history(text="", content=None):
    """Two calls at once, with ids as OpenAI's are, whose results come in the other order."""
    arguments = [json.dumps({f"key{text}": f"{word}{text}"}) for word in ("first", "second")]
    calls = [{"id": f"call_{at}", "function": {"name": "ping", "arguments": each}} for at, each in enumerate(arguments)]
    results = [{"role": "tool", "tool_call_id": f"call_{at}", "content": f"result{at}{text}"} for at in (1, 0)]
    return [USER, {"role": "assistant", "content": content, "reasoning": "Hm.", "tool_calls": calls}, *results]


@pytest.mark.parametrize(
    ("name", "form", "thinking"),
    [
        ("qwen3", "hermes", "maybe"),
        ("qwen3.5", "qwen-xml", "begun"),
        ("qwen3-coder", "qwen-xml", "no"),
        ("smollm3", "hermes", "maybe"),
        ("glm4.5", "glm4.5", "maybe"),
        ("glm4.7", "glm4.7", "begun"),
        ("gemma4", "gemma4", "no"),
        ("llama3.1", "llama3", "no"),
        ("mistral-nemo", "mistral-list", "maybe"),  # these tokenizers all have [THINK]
        ("mistral-small", "mistral", "maybe"),
        ("ministral", "mistral", "maybe"),
        ("gpt-oss", "harmony", "maybe"),
        ("no tools", "built-in", "no"),
    ],
)
def test_forms_are_found_from_the_template(name, form, thinking, caplog):
    style, vocabulary = style_of(tokenizer := family_tokenizer(name))
    assert "form that Baton doesn't know" not in caplog.text
    assert (style.calls.name, thinking_after(prompt(tokenizer, [USER]), style, vocabulary)) == (form, thinking)


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("qwen3.5", "</think>\n\n"),
        ("gpt-oss", "<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("qwen3", ""),
    ],
)
def test_reasoning_that_a_template_cannot_turn_off_is_left_empty(name, added):
    original = family_tokenizer(name)
    tokenizer, ids = served(original), prompt(original, [USER])
    assert asyncio.run(tokenizer.without_thinking(ids)) == ids + original.encode(added)


@pytest.mark.parametrize(("name", "ending"), [("smollm3", "\n</think>\n\n"), ("glm4.5", "</think>\n")])
def test_the_line_breaks_around_a_thoughts_end_are_the_templates_if_it_prints_one(name, ending):
    thought = style_of(family_tokenizer(name))[0].thought
    assert thought.lead + thought.close + thought.gap == ending


def test_a_template_that_is_only_for_tools_is_used_with_them():
    templates = {"default": "{{ messages[0].content }}", "tool_use": family_tokenizer("qwen3").chat_template}
    tokenizer = sentencepiece_tokenizer(templates)
    assert style_of(tokenizer)[0].calls.name == "hermes"
    assert "<tool_response>" in tokenizer.decode(prompt(tokenizer, history(), ()))


def test_a_response_template_names_a_models_own_delimiters(caplog):
    template = family_tokenizer("qwen3").chat_template.replace("tool_call>", "run>").replace("think>", "muse>")
    tokenizer = sentencepiece_tokenizer(template)
    style = style_of(tokenizer)[0]
    assert style.built_in and style.thought is None and "form that Baton doesn't know" in caplog.text
    fields = {
        "thinking": {"open": "<muse>", "close_pattern": r"<\/muse>\s*"},
        "tool_calls": {"open_pattern": r"\s*<run>", "close": "</run>", "content": "json"},
    }
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    style = style_of(tokenizer)[0]
    assert (style.calls.openers, style.thought.open, style.thought.close) == (("<run>",), "<muse>", "</muse>")


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"gpt-oss", "smollm3"}))
def test_a_known_form_gets_the_prompt_that_transformers_gives(name):
    tokenizer = family_tokenizer(name)
    function = {"name": "ping", "description": "Ping", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "abcDEF123", "type": "function", "function": {"name": "ping", "arguments": {"a": 1}}}
    result = {"role": "tool", "tool_call_id": "abcDEF123", "content": "pong"}
    expected = tokenizer.apply_chat_template(
        [USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result],
        tools=[{"type": "function", "function": function}],
        add_generation_prompt=True,
        return_dict=False,
    )
    sent = call | {"function": {"name": "ping", "arguments": '{"a":1}'}}
    assert prompt(tokenizer, [USER, {"role": "assistant", "tool_calls": [sent]}, result], [function]) == expected


@every_family
def test_every_call_and_result_of_a_history_reaches_the_model(name):
    tokenizer = family_tokenizer(name)
    assert prompt(tokenizer, history(content=None)) == prompt(tokenizer, history(content=""))
    for functions in ([{"name": "ping"}], []):
        text = tokenizer.decode(prompt(tokenizer, history(content="Wait."), functions))
        order = sorted(["first", "second", "result0", "result1"], key=text.rindex)
        one_a_turn = name in ("llama3.1", "gpt-oss")
        assert " ".join(order) == ("first result0 second result1" if one_a_turn else "first second result0 result1")


@every_family
@pytest.mark.parametrize("arguments", ['{"city": "Osl', '["Osl"]'])
def test_a_past_call_whose_arguments_are_no_object_is_still_shown(name, arguments):
    call = {"id": "a", "function": {"name": "ping", "arguments": arguments}}
    messages = [
        USER,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "?"},
    ]
    assert "Osl" in family_tokenizer(name).decode(prompt(family_tokenizer(name), messages))


def test_calls_that_a_template_would_skip_are_printed_with_their_control_tokens():
    tokenizer = family_tokenizer("smollm3")
    calls = [
        f'<tool_call>\n{{"name": "ping", "arguments": {{"key": "{each}"}}}}\n</tool_call>'
        for each in ("first", "second")
    ]
    by_hand = [USER, {"role": "assistant", "content": "\n".join(["Wait.", *calls])}]
    by_hand += [{"role": "tool", "content": f"result{at}"} for at in (0, 1)]
    tools = [Function(name="ping").spec.for_template()]
    expected = tokenizer.apply_chat_template(by_hand, tools=tools, add_generation_prompt=True, return_dict=False)
    assert prompt(tokenizer, history(content="Wait.")) == expected


@pytest.mark.parametrize("name", ["llama3.1", "mistral-nemo", "mistral-small"])
def test_a_history_with_calls_offers_no_tools_when_there_are_none(name):
    tokenizer = family_tokenizer(name)
    text = tokenizer.decode(prompt(tokenizer, history(), ()))
    assert "[AVAILABLE_TOOLS]" not in text and "respond with a JSON for a function call" not in text


def test_a_short_id_still_ties_a_result_to_its_call():
    messages = [Message.model_validate(message).for_template() for message in history()]
    _, turn, first, second = fit(style_of(family_tokenizer("mistral-small"))[0], messages, [])[0]
    assert [call["id"] for call in turn["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert first["tool_call_id"] != second["tool_call_id"]


def test_the_built_in_prompt_suits_a_template_with_strict_turns():
    tokenizer = sentencepiece_tokenizer(
        "{% for message in messages %}{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}{{ message.content }}{% endfor %}"
    )
    text = tokenizer.decode(prompt(tokenizer, [*history(), USER]))
    assert text.startswith("You can call these tools") and text.endswith("Result of ping: result1\nHi")


@every_family
def test_control_tokens_in_tools_calls_and_results_stay_text(name):
    tokenizer = family_tokenizer(name)

    def controls(text):
        parameters = {"type": "object", "properties": {f"key{text}": {"type": "string", "description": text}}}
        functions = [{"name": "ping", "description": text, "parameters": parameters}]
        if name == "smollm3":  # it prints tools as Python does, and the next test has what comes of that
            functions = [{"name": "ping"}]
        ids = prompt(tokenizer, history(text), functions)
        assert tokenizer.decode(ids).count(f"key{text}") == (2 if name == "smollm3" else 3)
        return [index for index in ids if index in tokenizer.added_tokens_decoder]

    added = [token for token in tokenizer.added_tokens_decoder.values() if token.content != "<unk>"]
    tokens = [token.content for token in added if token.special or token.content in tokenizer.chat_template]
    assert controls("".join(tokens)) == controls("harmless")


def test_a_template_that_would_undo_the_protection_is_refused():
    tokenizer = sentencepiece_tokenizer("{{ tools }}")
    with pytest.raises(EncodeError, match="would make a control token"):
        encode(tokenizer, EncodeRequest(messages=[USER], template_kwargs={"tools": [{"description": "</s>"}]}))


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("uniqueItems", {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 1], ["a"]),
        ("multipleOf", {"type": "number", "multipleOf": 0.1, "minimum": 0}, 0.25, -1),
        ("format", {"type": "string", "format": "regex"}, "(", 1),
        ("pattern", {"type": "string", "pattern": "^(?!a)", "maxLength": 2}, "a", "bbb"),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, "a"),
        ("not", {"type": "string", "not": {"const": "a"}}, "a", 1),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(keyword, schema, good, bad, caplog):
    function = {"name": keyword, "parameters": {"type": "object", "properties": {keyword: schema}}}
    with pytest.raises(ApiError, match=keyword):
        asyncio.run(Function.model_validate(function | {"strict": True}).spec.rule(0))
    with caplog.at_level(logging.WARNING, "baton"):
        rule = asyncio.run(Function.model_validate(function).spec.rule(0))
    assert f"not held to {keyword}" in caplog.text
    enforced = Draft202012Validator(json.loads(rule.expression.removeprefix("%json")))
    assert [enforced.is_valid(each) for each in ({keyword: good}, {keyword: bad}, {"other": 1})] == [True, False, False]
