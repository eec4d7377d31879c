"""Grammars for a call's arguments that aren't JSON: a tag for each, or braces with bare keys and strings unescaped.

llguidance's lexer takes the longest match and never goes back, which decides what is one lexeme here.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from gateway.text.grammar.cases import Case, Cases, Json
from gateway.text.grammar.keywords import JSON_STYLE, PATTERNS, Schema, Unenforceable
from gateway.text.grammar.quoted import whole_match

Marker = list[str | int]  # text, and the ids of special tokens

# For both the grammar and the reader. Templates print some values as Python does.
WORDS = {"null": None, "None": None, "true": True, "True": True, "false": False, "False": False}
_INTEGER = "-?(0|[1-9][0-9]*)"
SCALARS = {
    "null": "null|None",
    "boolean": "[tT]rue|[fF]alse",
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
OPENINGS = {"array": r'\[[\]\["{0-9tfn-]', "object": r'\{["}]'}  # the first two characters

TRACKED = 64  # properties that may come in any order: the parameter of a rule has a bit for each
_ANY = "/(?s:.*)/"
# Under a `~`, this is plainly nothing. `_ANY` would leave invalid UTF-8, to be ruled out at each step to a `maxLength`.
_ANY_BYTES = '(~("a" & "b"))'


class ValueTypes(NamedTuple):
    """The types that each argument may have. Between tags, only these tell the string "1" from the number."""

    named: dict[str, list[str]]
    other: list[str]

    def of(self, name: str | None) -> list[str]:
        return self.other if name is None else self.named.get(name, self.other)


class Writer(ABC):
    """The writer of one tool's rule."""

    def __init__(self, cases: Cases) -> None:
        self._cases = cases
        self._rules: list[str] = []
        self.types = ValueTypes({}, [])

    @abstractmethod
    def arguments(self, schema: Json) -> str:
        """The rule for arguments that fit this schema."""

    @abstractmethod
    def only_input(self, lark: str, is_terminal: bool) -> str:
        """The rule for the one argument `input`, whose text matches a grammar, or its terminal `TEXT`."""

    @abstractmethod
    def _member(self, name: str | None, taken: list[str], schema: Schema) -> str | None:
        """A key and its value, if any value fits. With no name, the key is any but those `taken`."""

    def _whole(self, start: str) -> str:
        return "\n".join(["%lark {", f"start: {start}", *self._rules, "}"])

    def _input(self, lark: str, is_terminal: bool, end: Marker) -> str:
        if not is_terminal:
            return self._rule(f"%lark {{\n{lark}\n}}") + f" {_spell(end)}"
        self._rules.append(lark)
        return self._until("TEXT", end)

    def _rule(self, expression: str, name: str = "part") -> str:
        self._rules.append(f"{name}_{len(self._rules)}: {expression}")
        return self._rules[-1].partition(":")[0]

    def _terminal(self, expression: str) -> str:
        return self._rule(expression, "LEXEME")

    def _members(self, case: Case, separator: str) -> str:
        """An object's members in any order. No property comes twice, and none that is required is missing."""
        for keyword in ("patternProperties", "minProperties", "maxProperties"):
            if case.each(keyword):
                raise Unenforceable(f"`{keyword}` is not supported in this model's form of call. Leave it out.")
        required = dict.fromkeys(name for each in case.each("required") for name in each)
        names = [*required, *(name for name in _properties(case) if name not in required)]
        members = [self._member(name, names, case.member(name)) for name in names]
        if None in members[: len(required)]:
            raise Unenforceable("no value fits a property that is `required`.")
        written = [self._rule(each) for each in members if each]
        other = self._member(None, names, case.member(None))
        # Past the bits, required properties come last and in order, and optional ones may come again.
        last = "".join(f" {separator} {each}" for each in written[TRACKED : len(required)])
        free = written[max(TRACKED, len(required)) :] + ([self._rule(other)] if other else [])

        rest, needed = f"rest_{len(self._rules)}", min(TRACKED, len(required))
        tracked = list(enumerate(written[:TRACKED]))
        ways = [(last or '""') + (f" %if is_ones([0:{needed}])" if needed else "")]
        ways += [f"{separator} {each} {rest}::set_bit({at}) %if bit_clear({at})" for at, each in tracked]
        ways += [f"{separator} {each} {rest}::_" for each in free]
        firsts = [f"{each} {rest}::{1 << at:#x}" for at, each in tracked] + [f"{each} {rest}::0x0" for each in free]
        if firsts:
            self._rules.append(f"{rest}::_: {' | '.join(ways)}")
        return self._rule(" | ".join(firsts + ([] if required else ['""'])))

    def _until(self, text: str, end: Marker) -> str:
        """A terminal's text, and then the marker, which the text doesn't hold."""
        if not isinstance(first := end[0], str):
            return f"{self._terminal(text)} {_spell(end)}"
        without = "" if end[1:] else f" & ~({_ANY_BYTES} {_literal(first)} {_ANY_BYTES})"
        return f"{self._terminal(f'(({text}){without}) {_literal(first)}')} {_spell(end[1:])}"

    def _json(self, cases: list[Case]) -> str:
        schema = self._cases.standalone({"anyOf": [case.schema for case in cases]}) | {"x-guidance": JSON_STYLE}
        return self._rule(f"%json {json.dumps(schema, ensure_ascii=False)}")


class TagsWriter(Writer):
    """Each argument is: before_key, KEY, before_value, a bare string or JSON, after_value, gap."""

    def __init__(self, cases: Cases, before_key: Marker, before_value: Marker, after_value: Marker, gap: Marker):
        super().__init__(cases)
        self._before_key, self._before_value, self._after_value, self._gap = before_key, before_value, after_value, gap

    def arguments(self, schema: Json) -> str:
        cases = [each for case in self._cases.of(schema) if case.type == "object" for each in case.spelt_out()]

        def types(name: str | None) -> list[str]:
            return sorted({value.type for case in cases for value in self._cases.of(case.member(name))})

        self.types = ValueTypes({name: types(name) for case in cases for name in _properties(case)}, types(None))
        return self._whole(" | ".join(self._members(case, "") for case in cases))

    def only_input(self, lark: str, is_terminal: bool) -> str:
        self.types = ValueTypes({}, ["string"])
        value = self._input(lark, is_terminal, self._after_value)
        return self._whole(f"{self._key('input', [])} {value} {_spell(self._gap)}")

    def _member(self, name: str | None, taken: list[str], schema: Schema) -> str | None:
        if not (cases := self._cases.of(schema)):
            return None
        types = self.types.of(name)
        words = [each for each in map(_scalar, cases) if each]
        as_json = [case for case in cases if case.type != "string" and not _scalar(case)]
        if strings := [_string(case) for case in cases if case.type == "string"]:
            # What the reader would take for another type is no string.
            others = [f"/{SCALARS[each]}/" for each in types if each in SCALARS]
            others += [f"/{OPENINGS[each]}/ {_ANY_BYTES}" for each in types if each in OPENINGS]
            if isinstance(end := self._after_value[0], str):  # and the lexer must see a number end with one byte
                others += [f"/{SCALARS[c.type]}/ {_literal(end[0])} {_ANY_BYTES}" for c in as_json if c.type in SCALARS]
            words.append(f"{_one_of(strings)} & ~{_one_of(others)}" if others else _one_of(strings))
        ways = [self._until(" | ".join(words), self._after_value)] if words else []
        ways += [f"{self._json(as_json)} {_spell(self._after_value)}"] if as_json else []
        return f"{self._key(name, taken)} {_one_of(ways)} {_spell(self._gap)}"

    def _key(self, name: str | None, taken: list[str]) -> str:
        if name is None:  # nor may it be one that another branch names, since the reader goes by that one's types
            key = self._terminal(_except(r"/[^<>\n]+/", [*taken, *self.types.named]))
            return f"{_spell(self._before_key)} {key} {_spell(self._before_value)}"
        if isinstance(end := self._before_value[0], str) and end in name:
            raise Unenforceable(f"the name {name[:100]!r} can't be written in this model's form of call. Rename it.")
        return f"{_spell(self._before_key)} {_literal(name)} {_spell(self._before_value)}"


class BracesWriter(Writer):
    """JSON with no spaces, whose keys are bare and whose strings stand unescaped between two `quote`s."""

    def __init__(self, cases: Cases, quote: Marker) -> None:
        super().__init__(cases)
        self._quote = quote
        self._values: dict[str, str | None] = {}  # the rule for each schema, which may refer to itself

    def arguments(self, schema: Json) -> str:
        return self._whole(self._value(schema) or "")

    def only_input(self, lark: str, is_terminal: bool) -> str:
        value = self._input(lark, is_terminal, self._quote)
        return self._whole(f'"{{input:" {_spell(self._quote)} {value} "}}"')

    def _value(self, schema: Schema) -> str | None:
        if (key := json.dumps(schema)) not in self._values:
            cases = self._cases.of(schema)
            name = self._values[key] = f"value_{len(self._values)}" if cases else None
            ways = " | ".join(map(self._case, cases))
            self._rules += [f"{name}: {ways}"] if name else []
        return self._values[key]

    def _case(self, case: Case) -> str:
        if case.type == "string":
            return self._quoted(_string(case))
        if case.type == "object":
            return " | ".join(f'"{{" {self._members(each, _literal(","))} "}}"' for each in case.spelt_out())
        if case.type == "array":
            return " | ".join(f'"[" {self._items(each)} "]"' for each in case.spelt_out())
        return self._terminal(scalar) if (scalar := _scalar(case)) else self._json([case])

    def _quoted(self, text: str) -> str:
        return f"{_spell(self._quote)} {self._until(text, self._quote)}"

    def _member(self, name: str | None, taken: list[str], schema: Schema) -> str | None:
        if (value := self._value(schema)) is None:
            return None
        if name is None:
            bare = self._terminal(_except(r"/[^\s:<{}\[\],][^:<{}\[\],]*/", taken))
            return f'({bare} | {self._quoted(_except(_ANY, taken))}) ":" {value}'
        key = _literal(name) if re.fullmatch(r"[^:<{}\[\],]+", name) else self._quoted(_literal(name))
        return f'{key} ":" {value}'

    def _items(self, case: Case) -> str:
        count = max([1, *map(len, case.each("prefixItems"))])  # these are written one by one; the first has no comma
        *firsts, rest = (self._value(case.item(at)) for at in range(count + 1))
        least, most = max([0, *case.each("minItems")]), min(case.each("maxItems"), default=None)
        if None in firsts:
            firsts, rest = firsts[: firsts.index(None)], None
        tail = ""
        if rest and (most is None or most > count):
            tail = f'("," {rest}){{{max(0, least - count)},{"" if most is None else most - count}}}'
        for at, item in reversed(list(enumerate(firsts[:most]))):
            tail = self._rule(f"{_literal(',') if at else ''} {item} {tail}") + ("" if at < least else "?")
        return tail


WRITERS: dict[str, Any] = {"Tags": TagsWriter, "Braces": BracesWriter}


def _properties(case: Case) -> dict[str, None]:
    return dict.fromkeys(name for keyword in ("properties", "required") for each in case.each(keyword) for name in each)


def _string(case: Case) -> str:
    """The terminal for a case's strings, as they are."""
    if case.values is not None:
        return _one_of(map(_literal, case.values))
    least, most = max([0, *case.each("minLength")]), min(case.each("maxLength"), default="")
    patterns = [*case.each("pattern"), *map(PATTERNS.__getitem__, case.each("format"))]
    parts = [f"/{regex_to_lark(whole_match(each), 'dw')}/" for each in patterns]
    parts += [f"/(?s:.{{{least},{most}}})/"] if least or most != "" else []
    return f"({' & '.join(parts) or _ANY})"


def _scalar(case: Case) -> str | None:
    """The terminal for a null, a boolean or a number, unless it has bounds that only `%json` can hold."""
    if case.type not in SCALARS:
        return None
    if case.values is not None:
        return _one_of(_literal(spelt) for value in case.values for spelt in sorted({json.dumps(value), str(value)}))
    return None if case.parts and case.type in ("integer", "number") else f"/{SCALARS[case.type]}/"


def _except(terminal: str, texts: list[str]) -> str:
    return f"{terminal} & ~{_one_of(map(_literal, texts))}" if texts else terminal


def _one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _spell(marker: Marker) -> str:
    return " ".join(_literal(part) if isinstance(part, str) else f"<[{part}]>" for part in marker)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
