"""Finds out which forms a model uses, by having its template write a turn."""

import logging
import re
from dataclasses import astuple, dataclass, fields, replace
from typing import Any, TypeVar

from gateway.text.turns.builtin import BUILT_IN
from gateway.text.turns.declared import declared_calls, declared_thoughts
from gateway.text.turns.forms import CALLS, ID, THOUGHTS, Braces, CallForm, Spellings, Tags, ThoughtForm
from gateway.text.turns.template import CALL, TOOL, TemplateSupport, probe, render
from gateway.text.vocabulary import Vocabulary

log = logging.getLogger("baton")

Form = TypeVar("Form", CallForm, ThoughtForm, Tags)

# The parser reads a special token as a lone surrogate. Decoding never gives one, so no text can pass for it.
FIRST_MARK = 0xD800
MARK = re.compile("([\ud800-\udfff])")

_USER = {"role": "user", "content": "Hi"}


@dataclass(frozen=True)
class Style:
    """A model's forms, with its special tokens as marks."""

    calls: CallForm
    thought: ThoughtForm | None
    marks: dict[int, str]  # by token id
    stop_ids: list[int]  # of `calls.stops`
    support: TemplateSupport
    support_with_tools: TemplateSupport
    has_tool_template: bool  # a second one, which alone writes calls, and is chosen when `tools` is given
    needs_examples: bool  # in the built-in prompt; a model that was taught tools or reasoning follows it without

    @property
    def built_in(self) -> bool:
        return self.calls is BUILT_IN

    @property
    def notation(self) -> list[Any] | None:
        """For arguments that aren't JSON, the name of their grammar's writer, and its markers."""
        if (form := self.calls.notation) is None:
            return None
        ids = {mark: index for index, mark in self.marks.items()}
        markers = ([ids.get(part, part) for part in MARK.split(each) if part] for each in astuple(form))
        return [type(form).__name__, *markers]


def detect(options: dict[str, Any], vocabulary: Vocabulary) -> Style:
    """A model's style, from its tokenizer's chat template, response template and named tokens."""
    declared = (options.get("response_template") or {}).get("fields", {})
    offered = render(options, [_USER], [TOOL])
    turn = render(options, [_USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}], [TOOL])
    has_tools = "probe_tool" in offered
    forms = (*CALLS, *declared_calls(declared, turn)) if has_tools else ()
    calls = next((form for form in forms if _writes(form, turn)), None)
    if has_tools and calls is None:
        log.warning("The chat template writes tool calls in a form that Baton doesn't know. Tools use its own prompt.")
    templates = options.get("chat_template")
    template = str(templates)
    known = (form for form in THOUGHTS if form.open.strip() in template or form.close in template)
    special = (form for form in THOUGHTS if form.open in vocabulary.special_by_text)
    thought = next(known, None) or next(declared_thoughts(declared), None) or next(special, None)

    marks: dict[int, str] = {}
    stop_ids = [vocabulary.special_by_text.get(stop) for stop in (calls.stops if calls else ())]
    return Style(
        calls=_marked(calls, vocabulary, marks) if calls else BUILT_IN,
        thought=_marked(_with_breaks(thought, options), vocabulary, marks) if thought else None,
        marks=marks,
        stop_ids=[index for index in stop_ids if index is not None],
        support=probe(options, None),
        support_with_tools=probe(options, [TOOL]),
        has_tool_template=isinstance(templates, dict) and "tool_use" in templates,
        needs_examples=not has_tools and thought is None,
    )


def _with_breaks(thought: ThoughtForm, options: dict[str, Any]) -> ThoughtForm:
    """Families that share their marks differ in the line breaks around the end of a thought."""
    turn = render(options, [_USER, {"role": "assistant", "reasoning_content": "probe_0", "content": "probe_1"}], None)
    found = re.search(rf"probe_0(\s*){re.escape(thought.close)}(\s*)probe_1", turn)
    return replace(thought, lead=found[1], gap=found[2]) if found else thought


def _writes(form: CallForm, turn: str) -> bool:
    def any_of(spellings: Spellings) -> str:
        return "(?:" + "|".join(re.escape(each.replace(ID, "abc123XYZ")) for each in spellings) + ")"

    before = any_of(form.openers) + any_of(form.to_name)
    arguments = r"\{x:1\}" if form.notation else r'\{"x": ?1\}'
    if isinstance(tags := form.notation, Tags):
        arguments = re.escape(f"{tags.before_key}x{tags.before_value}1{tags.after_value}{tags.gap}")
    after = any_of(form.to_arguments) + arguments + any_of(form.after) + any_of(form.end)
    return re.search(f"{before}probe_tool{after}", turn) is not None


def _marked(form: Form, vocabulary: Vocabulary, marks: dict[int, str]) -> Form:
    """The form with a mark for each special token in it. New ones are added to `marks`."""

    def mark(value: Any) -> Any:
        if isinstance(value, Tags):
            return _marked(value, vocabulary, marks)
        if isinstance(value, Braces):
            return Braces(mark(value.quote))
        if isinstance(value, tuple):
            return tuple(map(mark, value))
        if isinstance(value, str):
            for text in sorted(filter(value.__contains__, filter(None, vocabulary.special_by_text)), key=len)[::-1]:
                index = vocabulary.special_by_text[text]
                value = value.replace(text, marks.setdefault(index, chr(FIRST_MARK + len(marks))))
        return value

    return replace(form, **{each.name: mark(getattr(form, each.name)) for each in fields(form) if each.name != "name"})
