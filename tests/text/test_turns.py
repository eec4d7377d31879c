"""The parser and the grammar, for every form: against what real templates write, and against each other."""

import json
import random
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import validate
from transformers.utils.chat_parsing import parse_response

from gateway.api.tools import MAX_TOOLS
from gateway.text.answer import Delta
from gateway.text.decoding import Decoder, Vocabulary
from gateway.text.grammar.checker import KINDS
from gateway.text.turns.history import fit
from gateway.text.turns.layout import Layout, lark, thinking_after
from gateway.text.turns.parsed_answer import ParsedAnswer
from gateway.text.turns.style import detect
from tests.support.families import FAMILIES, family_tokenizer
from workers.model.grammar import Grammars, allows
from workers.protocol.grammar import DROPS_SPACE
from workers.protocol.messages import GenerateRequest
from workers.protocol.settings import ModelSettings
from workers.tokenizer import describe

every_family = pytest.mark.parametrize("name", [*FAMILIES, "no tools"])
USER = {"role": "user", "content": "Hi"}
SMALL = {"type": "string", "maxLength": 4}
SCHEMAS = {
    "get": {"type": "object", "properties": {"a": SMALL}, "required": ["a"], "additionalProperties": False},
    "get_all": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": n, "description": "", "parameters": s}} for n, s in SCHEMAS.items()]
FORMAT = {"type": "object", "properties": {"name": SMALL}, "required": ["name"], "additionalProperties": False}


class Family:
    def __init__(self, name):
        self.tokenizer = family_tokenizer(name)
        info = describe(self.tokenizer, ModelSettings())
        self.vocabulary = Vocabulary(info, len(self.tokenizer))
        self.style = detect(info.options, self.vocabulary)
        self.stop_ids = [self.tokenizer.eos_token_id, *self.style.stop_ids]
        self.grammars = Grammars(info, len(self.tokenizer), self.stop_ids)
        self.prompt = self.encode(self.render([USER], add_generation_prompt=True))
        self.thinking = thinking_after(self.prompt, self.style, self.vocabulary)

    def render(self, messages, **options):
        messages, arguments = fit(self.style, messages, TOOLS)
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **arguments, **options)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def written(self, reasoning, text, calls):
        """The ids of this turn, as the model's template writes it."""
        turn = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
        if calls:
            functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
            turn["tool_calls"] = [{"id": "call_1", "type": "function", "function": each} for each in functions]
        prompt, whole = self.render([USER], add_generation_prompt=True), self.render([USER, turn])
        assert whole.startswith(prompt)
        space = " " * self.vocabulary.strips_space  # encoding puts it back
        ids = self.encode(whole.removeprefix(prompt).removeprefix(space).removesuffix("\n").removesuffix("assistant:"))
        assert ids[-1] in self.stop_ids
        return ids

    def layout(self, **fields):
        return Layout(self.style, self.thinking, **{"tools": tuple(SCHEMAS)} | fields)

    def constraint(self, layout, schemas=SCHEMAS):
        rules = {f"tool_{at}": schemas[name] for at, name in enumerate(layout.tools)} | {"format": FORMAT}
        grammar = "\n".join([lark(layout), *(f"{name}: {json_rule(json.dumps(rules[name]))}" for name in rules)])
        grammar = DROPS_SPACE * self.vocabulary.strips_space + grammar
        request = GenerateRequest(prompt=[0], max_tokens=9999, stop_ids=self.stop_ids, grammar=grammar)
        return self.grammars.constrain(request)

    def permits(self, layout, ids, schemas=SCHEMAS):
        constraint = self.constraint(layout, schemas)
        return all(allows(constraint.masks([0, *ids[:at]], [])[0], token) for at, token in enumerate(ids))

    def parse(self, layout, ids, sizes=(10**6,), stops=()):
        """The reasoning, text, calls, finish reason and reasoning tokens, from events of these sizes in turn."""
        request = GenerateRequest(prompt=[0], max_tokens=len(ids), stop_ids=self.stop_ids)
        answer, whole = ParsedAnswer(0, request, Decoder(self.vocabulary), list(stops), layout), Delta(0)
        at, turn, opened = 0, 0, []
        while not answer.finish:
            event = {"ids": ids[at : (at := at + sizes[turn % len(sizes)])]}
            if at >= len(ids):
                event["finish"] = "stop" if ids and ids[-1] in self.stop_ids else "length"
            delta, turn = answer.take(event), turn + 1
            opened += [call.index for call in delta.calls if call.id or call.name]
            whole.extend(delta)
        assert opened == [call.index for call in whole.calls] == list(range(len(opened)))
        calls = [(call.name, call.arguments) for call in whole.calls]
        return whole.reasoning, whole.text, calls, whole.finish, answer.reasoning_tokens


family = cache(Family)


@cache
def json_rule(schema):
    return KINDS["json"](json.loads(schema))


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
    reasoning = reasoning if name in ("qwen3", "qwen3.5", "gpt-oss") else ""
    if name == "qwen3.5":  # it would split the text at a </think>, the built-in form's arguments included
        reasoning = reasoning or "a"
    calls = calls if model.style.calls.to_next else calls[:1]
    text = "" if calls and name in ("llama3.1", "mistral-nemo", "mistral-small", "gpt-oss") else text or "a"
    ids, layout = model.written(reasoning, text, calls), model.layout()
    arguments = [(name, json.dumps(each, ensure_ascii=False)) for name, each in calls]
    assert model.parse(layout, ids, sizes)[:4] == (reasoning, text, arguments, "tool_calls" if calls else "stop")
    assert model.permits(layout, ids, dict.fromkeys(SCHEMAS, {"type": "object"}))  # noqa: RUF024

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


def wander(model, layout, seed):
    """An answer of tokens that the grammar allows, by a model that is fond of markers."""
    chance, constraint, ids = random.Random(seed), model.constraint(layout), []
    form, thought = model.style.calls, model.style.thought
    markers = [*form.openers, *form.late_openers, *form.to_next, *([thought.open, thought.close] if thought else [])]
    spelt = {ord(mark): model.tokenizer.decode(index) for index, mark in model.style.marks.items()}
    wishes = [model.encode(marker.translate(spelt)) for marker in (*markers, "\n", '"}', 'get"')] + [model.stop_ids[:1]]
    wish = []
    while len(ids) < 400 and not (ids and ids[-1] in model.stop_ids):
        mask = constraint.masks([0, *ids], [])[0]
        wish = wish or list(chance.choice(wishes))
        if not allows(mask, token := wish.pop(0)):
            token, wish = int(chance.choice(np.flatnonzero(np.unpackbits(mask, bitorder="little")))), []
        ids.append(token)
    return ids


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


@pytest.mark.parametrize("name", ["qwen3", "ministral", "gpt-oss", "no tools"])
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


def test_as_many_tools_as_the_limit_allows_fit_in_one_grammar():
    schemas = {f"t{at}": {"properties": {f"p{at}_{n}": SMALL for n in range(3)}} for at in range(MAX_TOOLS)}
    model = family("qwen3")
    ids = model.written("", "", [("t255", {"p255_1": "a"})])
    assert model.permits(model.layout(tools=tuple(schemas)), ids, schemas)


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
