"""Finds out which forms a model uses, by having its template write a turn."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from gateway.text.decoding import Vocabulary
from gateway.text.turns.builtin import BUILT_IN
from gateway.text.turns.forms import CALLS, ID, THOUGHTS, CallForm, Spellings, ThoughtForm

log = logging.getLogger("baton")

Form = TypeVar("Form", CallForm, ThoughtForm)

# The parser reads a special token as a lone surrogate. Decoding never gives one, so no text can pass for it.
FIRST_MARK = 0xD800
MARK = re.compile("([\ud800-\udfff])")

_USER = {"role": "user", "content": "Hi"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "X"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "Probe", "parameters": _PARAMETERS}}
_CALL = {"id": "abc123XYZ", "type": "function", "function": {"name": "probe_tool", "arguments": {"x": 1}}}


@dataclass(frozen=True)
class Style:
    """A model's forms, with its special tokens as marks."""

    calls: CallForm
    thought: ThoughtForm | None
    marks: dict[int, str]  # by token id
    stop_ids: list[int]  # of `calls.stops`
    takes_system: bool
    has_tool_template: bool  # a second one, which alone writes calls, and is chosen when `tools` is given
    needs_examples: bool  # in the built-in prompt; a model that was taught tools or reasoning follows it without

    @property
    def built_in(self) -> bool:
        return self.calls is BUILT_IN


def detect(options: dict[str, Any], vocabulary: Vocabulary) -> Style:
    """`options` are the tokenizer's: its chat template, its response template and its named tokens."""
    declared = (options.get("response_template") or {}).get("fields", {})
    offered = _render(options, [_USER], [_TOOL])
    turn = _render(options, [_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], [_TOOL])
    has_tools = "probe_tool" in offered
    calls = next((form for form in (*CALLS, *_declared_calls(declared)) if has_tools and _writes(form, turn)), None)
    if has_tools and calls is None:
        log.warning("The chat template writes tool calls in a form that Baton doesn't know. Tools use its own prompt.")
    templates = options.get("chat_template")
    template = str(templates)
    known = (form for form in THOUGHTS if form.open.strip() in template or form.close in template)
    special = (form for form in THOUGHTS if form.open in vocabulary.special_by_text)
    thought = next(known, None) or next(_declared_thoughts(declared), None) or next(special, None)

    marks: dict[int, str] = {}
    stop_ids = [vocabulary.special_by_text.get(stop) for stop in (calls.stops if calls else ())]
    return Style(
        calls=_marked(calls, vocabulary, marks) if calls else BUILT_IN,
        thought=_marked(thought, vocabulary, marks) if thought else None,
        marks=marks,
        stop_ids=[index for index in stop_ids if index is not None],
        takes_system="probe_text" in _render(options, [{"role": "system", "content": "probe_text"}, _USER], None),
        has_tool_template=isinstance(templates, dict) and "tool_use" in templates,
        needs_examples=not has_tools and thought is None,
    )


def _render(options: dict[str, Any], messages: list[Any], tools: list[Any] | None) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template  # late, because it takes a second

    template = options.get("chat_template")
    if isinstance(template, dict):
        template = (tools and template.get("tool_use")) or template.get("default")
    tokens = {name: value for name, value in options.items() if name.endswith("_token")}
    try:
        return str(render_jinja_template([messages], tools=tools, chat_template=template, **tokens)[0][0])
    except Exception:  # a template refuses a chat by raising anything at all
        return ""


def _writes(form: CallForm, turn: str) -> bool:
    def any_of(spellings: Spellings) -> str:
        return "(?:" + "|".join(re.escape(each.replace(ID, "abc123XYZ")) for each in spellings) + ")"

    before = any_of(form.openers) + any_of(form.to_name)
    after = any_of(form.to_arguments) + r'\{"x": ?1\}' + any_of(form.after) + any_of(form.end)
    return re.search(f"{before}probe_tool{after}", turn) is not None


def _delimiters(field: dict[str, Any]) -> tuple[str, str] | None:
    """A response template's field serves if its ends are fixed text, white space aside: the grammar must spell them."""

    def fixed(end: str) -> str:
        pattern = str(field.get(f"{end}_pattern", "")).removeprefix(r"\s*").removesuffix(r"\s*")
        is_fixed = re.fullmatch(r"(?:[^\\.^$*+?()\[{|]|\\\W)*", pattern)
        return field[end] if isinstance(field.get(end), str) else re.sub(r"\\(.)", r"\1", pattern) if is_fixed else ""

    return (fixed("open"), fixed("close")) if fixed("open") and fixed("close") else None


def _declared_thoughts(declared: dict[str, Any]) -> Iterator[ThoughtForm]:
    for name in ("reasoning_content", "thinking", "reasoning"):
        if ends := _delimiters(declared.get(name, {})):
            yield ThoughtForm(*ends)


def _declared_calls(declared: dict[str, Any]) -> Iterator[CallForm]:
    """Hermes's JSON between the model's own delimiters, with or without line breaks."""
    if ends := _delimiters(declared.get("tool_calls", {})):
        for gap in ("\n", ""):
            yield CallForm(
                "response template",
                openers=(ends[0],),
                late_openers=(ends[0],),
                to_name=(gap + '{"name": "',),
                to_arguments=('", "arguments": ',),
                after=("}" + gap + ends[1],),
                to_next=tuple(between + ends[0] + gap + '{"name": "' for between in ("\n", "")),
            )


def _marked(form: Form, vocabulary: Vocabulary, marks: dict[int, str]) -> Form:
    """The form with a mark for each special token in it. New ones are added to `marks`."""

    def mark(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(mark, value))
        if isinstance(value, str):
            for text in sorted(filter(value.__contains__, filter(None, vocabulary.special_by_text)), key=len)[::-1]:
                index = vocabulary.special_by_text[text]
                value = value.replace(text, marks.setdefault(index, chr(FIRST_MARK + len(marks))))
        return value

    return replace(form, **{each.name: mark(getattr(form, each.name)) for each in fields(form) if each.name != "name"})
