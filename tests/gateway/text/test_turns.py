"""The parser and the grammar, for every form: against what real templates write, and against each other."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import validate
from transformers.utils.chat_parsing import parse_response

from gateway.api.openai.tools import MAX_TOOLS
from gateway.text.answer import Detokenizer
from gateway.text.turns.layout import AnswerLayout, mid_text
from gateway.text.turns.parsed_answer import ParsedAnswer, ThinkingBudget
from tests.support.families import FAMILIES
from tests.support.turns import FORMAT, SCHEMAS, SMALL, family, wander
from workers.protocol.messages import GenerateRequest

pytestmark = pytest.mark.slow

every_family = pytest.mark.parametrize("name", [*FAMILIES, "no tools"])


def joined(*parts):
    return st.lists(st.sampled_from(parts), max_size=6).map("".join)


PROSE = ["a", " t", "\n", "\n\n", " ", "<", "<tool", "</th", "[TOOL", "你好", "🦙", "}", '"', "\\", "."]
prose = joined(*PROSE).map(str.strip)
strings = joined(*PROSE, "{", "</tool_call>", "<tool_call>", "</think>", '{"name": "')
values = st.recursive(strings | st.integers(0, 9), lambda inner: st.dictionaries(strings, inner), max_leaves=3)
calls = st.lists(st.tuples(st.sampled_from(list(SCHEMAS)), st.dictionaries(strings, values, max_size=2)), max_size=3)
cuts = st.lists(st.integers(1, 9), min_size=1, max_size=5)


@every_family
@settings(max_examples=20)
@given(reasoning=prose, text=prose, calls=calls, sizes=cuts, end=st.integers(0, 200), stops=st.lists(prose, max_size=1))
def test_a_turn_reads_back_as_the_template_wrote_it_wherever_it_is_cut(name, reasoning, text, calls, sizes, end, stops):
    model = family(name)
    # Leave out what this template doesn't write.
    reasons = name in ("qwen3", "qwen3.5", "gpt-oss", "glm4.5", "glm4.7") or (name == "gemma4" and calls)
    reasoning = reasoning if reasons else ""
    if name == "glm4.7":  # it prompts with <think>, and leaves that out before an empty thought
        reasoning = reasoning or "a"
    calls = calls if model.style.calls.to_next else calls[:1]
    text = "" if calls and name in ("llama3.1", "mistral-nemo", "mistral-small", "gpt-oss", "gemma4") else text or "a"
    if name == "glm4.7":  # its tags are special tokens, which no text holds
        calls = [(tool, {key: str(each).replace("<", "") for key, each in given.items()}) for tool, given in calls]
    if model.style.notation:  # test_notations.py has the keys and values that are hard for these
        calls = [(tool, {f"k{at}": each for at, each in enumerate(map(repr, given.values()))}) for tool, given in calls]
    anything = {"type": "object", "additionalProperties": {"type": "string"} if model.style.notation else True}
    schemas = dict.fromkeys(SCHEMAS, anything)
    ids, layout = model.written(reasoning, text, calls), model.layout(schemas)
    arguments = [(name, json.dumps(each, ensure_ascii=False)) for name, each in calls]
    assert model.parse(layout, ids, sizes)[:4] == (reasoning, text, arguments, "tool_calls" if calls else "stop")
    assert model.permits(layout, ids, schemas)

    short, stops = ids[:end], list(filter(None, stops))
    assert model.parse(layout, short, sizes, stops) == model.parse(layout, short, stops=stops)
    if len(short) < len(ids):
        _, _, begun, finish, _ = model.parse(layout, short)
        assert finish == "length"
        assert all(a[0] == b[0] and b[1].startswith(a[1]) for a, b in zip(begun, arguments, strict=False))


@every_family
@settings(max_examples=20)
@given(data=st.data(), sizes=cuts)
def test_even_nonsense_reads_the_same_wherever_it_is_cut(name, data, sizes):
    model = family(name)
    marks = [model.tokenizer.decode(index) for index in model.style.marks]
    parts = [*marks, "<think>", "</think>", "<tool_call>", '\n{"name": "', '{"name": "', "final", "{", *PROSE]
    ids = model.encode(data.draw(st.lists(st.sampled_from(parts)).map("".join)))
    ids = [index for index in ids if index not in model.stop_ids]
    whole = model.parse(model.layout(), ids)
    assert model.parse(model.layout(), ids, sizes) == whole
    json.dumps(whole, ensure_ascii=False).encode()  # no mark has got out


@every_family
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"parallel": False},
        {"text": "none"},
        {"text": "none", "tools": ("get",), "parallel": False},
        {"text": "format"},
        {"text": "format", "tools": ()},
    ],
    ids=str,
)
def test_whatever_the_grammar_allows_is_read_as_a_valid_message(name, fields):
    model, endings = family(name), set()
    layout = model.layout(**fields)
    for seed in range(16):
        ids = wander(model, layout, seed)
        _, text, calls, finish, _ = model.parse(layout, ids)
        assert (finish == "length") == (ids[-1] not in model.stop_ids), model.tokenizer.decode(ids)
        assert len(calls) <= 1 or layout.parallel
        endings.add(finish)
        if finish == "stop" and layout.text == "format":
            validate(json.loads(text), FORMAT)
        elif finish == "tool_calls":
            assert not text or layout.text == "free"
            for tool, arguments in calls:
                assert tool in layout.tools
                validate(json.loads(arguments), SCHEMAS[tool])
    assert ("tool_calls" in endings, "stop" in endings) == (bool(layout.tools), layout.text != "none")


@pytest.mark.parametrize("name", ["qwen3", "ministral", "gpt-oss", "gemma4", "glm4.5", "no tools"])
def test_with_tool_choice_none_no_call_can_begin(name):
    model = family(name)
    assert model.permits(model.layout(tools=()), model.written("", "a <tool", []))
    assert not model.permits(model.layout(tools=()), model.written("", "", [("get_all", {})]))


HARMONY_CALL = '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"a":"b"}<|call|>'
BARE_CALL = '{"name": "get", "parameters": {"a":"b"}}'
NEXT = "<|end|><|start|>assistant"
GET = [("get", '{"a":"b"}')]


@pytest.mark.parametrize(
    ("name", "output", "expected"),
    [
        ("gpt-oss", f"<|channel|>analysis<|message|>Hm.{NEXT}{HARMONY_CALL}", ("Hm.", "", GET)),
        ("gpt-oss", f"<|channel|>commentary<|message|>On it.{NEXT}{HARMONY_CALL}", ("", "On it.", GET)),
        ("llama3.1", '<|python_tag|>{"name": "get", "parameters": {"a":"b"}}<|eom_id|>', ("", "", GET)),
        ("llama3.1", '{"type": "function", "name": "get", "parameters": {"a":"b"}}<|eot_id|>', ("", "", GET)),
        ("llama3.1", '{"age": 3} or {"name": "get"}<|eot_id|>', ("", '{"age": 3} or {"name": "get"}', [])),
        ("mistral-nemo", '[TOOL_CALLS] [{"name": "get", "arguments": {"a":"b"}}]</s>', ("", "", GET)),
        ("ministral", '[THINK]Hm.[/THINK]So[TOOL_CALLS]get[ARGS]{"a":"b"}</s>', ("Hm.", "So", GET)),
        ("qwen3", "<think>Use <tool_call>?</think>No <think> <|im_end|>", ("Use <tool_call>?", "No <think> ", [])),
        ("qwen3", "\n  indented\n<|im_end|>", ("", "\n  indented\n", [])),
    ],
)
def test_what_models_write_though_their_templates_do_not(name, output, expected):
    model = family(name)
    assert model.parse(model.layout(), model.encode(output))[:3] == expected
    assert model.permits(model.layout(), model.encode(output))


def test_a_special_token_that_the_model_only_spells_is_text():
    model = family("ministral")
    ids = [*model.encode("[TOOL_"), *model.encode("CALLS]get{}</s>")]
    assert model.parse(model.layout(), ids)[:4] == ("", "[TOOL_CALLS]get{}", [], "stop")


def test_a_format_applies_only_after_the_reasoning():
    model = family("qwen3.5")
    layout = model.layout(text="format", tools=())
    ids = model.encode('Any {text.\n</think>\n\n{"name": "Al"}<|im_end|>')
    assert model.permits(layout, ids) and model.parse(layout, ids)[:2] == ("Any {text.", '{"name": "Al"}')
    assert not model.permits(layout, model.encode("Hm.</think>\n\nAl"))
    assert not model.permits(layout, model.encode("Hm.<|im_end|>"))


def test_a_bare_call_is_told_from_a_format_that_begins_like_one():
    model = family("llama3.1")
    layout = model.layout(text="format")
    for output, expected in [('{"name": "get"}', ('{"name": "get"}', [])), (BARE_CALL, ("", GET))]:
        ids = model.encode(f"{output}<|eot_id|>")
        assert model.permits(layout, ids) and model.parse(layout, ids, [1])[1:3] == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_as_many_tools_as_the_limit_allows_fit_in_one_grammar(name):
    properties = [{f"p{at}_{n}": SMALL for n in range(3)} for at in range(MAX_TOOLS)]
    schemas = {f"t{at}": {"type": "object", "properties": each} for at, each in enumerate(properties)}
    model = family(name)
    ids = model.written("", "", [("t255", {"p255_1": "a"})])
    assert model.permits(model.layout(schemas), ids, schemas)


def test_the_message_is_that_of_transformers_own_parser():
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"},
        "content": {"close": "<|im_end|>"},
    }
    model = family("qwen3")
    ids = model.written("Two\nlines.", "Wait.", [("get", {"a": "}"}), ("get_all", {})])
    theirs = parse_response(model.tokenizer.decode(ids), {"start_anchor": "assistant\n", "fields": fields}, prefix="")
    reasoning, text, calls, *_ = model.parse(model.layout(), ids)
    calls = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls]
    assert theirs == {"reasoning_content": reasoning, "content": text, "tool_calls": calls}


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "ministral", "gpt-oss", "gemma4", "glm4.7"])
@pytest.mark.parametrize("text", ["free", "format", "none"])
def test_a_thought_that_is_closed_at_its_budget_still_follows_the_grammar(name, text):
    model = family(name)
    layout, thought = model.layout(text=text), model.style.thought
    spelt = {ord(mark): model.vocabulary.pieces[index].decode() for index, mark in model.style.marks.items()}
    ids = model.encode(("" if model.thinking == "begun" else thought.open).translate(spelt) + "é" * 40)
    closing = model.encode((thought.lead + thought.close).translate(spelt))
    for budget in (20, 21):  # one of them falls inside a character
        request = GenerateRequest(prompt=[0], max_tokens=999, stop_ids=model.stop_ids)
        answer = ParsedAnswer(0, request, Detokenizer(model.vocabulary), [], layout, ThinkingBudget(budget, closing))
        delta = answer.take({"ids": ids, "finish": "length"})
        generated = answer.remainder().generated
        assert (set(delta.reasoning), delta.finish, generated[-len(closing) :]) == ({"é"}, None, closing)
        assert model.permits(layout, generated)


@every_family
def test_a_continued_answer_is_text_from_its_first_token(name):
    model = family(name)
    layout = AnswerLayout(mid_text(model.style), "no", tools=tuple(SCHEMAS))
    ids = [*model.encode("and so on"), model.tokenizer.eos_token_id]
    assert model.permits(layout, ids) and model.parse(layout, ids)[1] == "and so on"
