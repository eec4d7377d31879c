"""Takes a schema apart into its cases: each has one type, and no `$ref`, `anyOf` or the like at its top."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from gateway.text.grammar.keywords import Schema

Json = dict[str, Any]

TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_COMBINING = ("allOf", "anyOf", "oneOf", "$ref", "$defs")


@dataclass(frozen=True)
class Case:
    """The values of one type that fit all of `parts`, or just those in `values`."""

    type: str
    parts: list[Json]
    values: list[Any] | None = None

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def schema(self) -> Json:
        if self.values is not None:
            return {"enum": self.values}
        typed = [part | {"type": self.type} for part in self.parts or [{}]]
        return typed[0] if len(typed) == 1 else {"allOf": typed}

    def member(self, name: str | None) -> Schema:
        """An object's schema for this property. None stands for any that no part names."""
        return all_of([p.get("properties", {}).get(name, p.get("additionalProperties", True)) for p in self.parts])

    def item(self, at: int) -> Schema:
        return all_of([(part.get("prefixItems", [])[at:] or [part.get("items", True)])[0] for part in self.parts])

    def spelt_out(self) -> list["Case"]:
        """For arrays or objects: cases that say the same with no `values`."""

        def keywords(value: Any) -> Json:
            if isinstance(value, list):
                return {"prefixItems": [{"const": each} for each in value], "items": False, "minItems": len(value)}
            properties = {name: {"const": each} for name, each in value.items()}
            return {"properties": properties, "required": list(value), "additionalProperties": False}

        return [self] if self.values is None else [Case(self.type, [keywords(value)]) for value in self.values]


def all_of(schemas: list[Schema]) -> Schema:
    kept = [each for at, each in enumerate(schemas) if each is not True and each not in schemas[:at]]
    return {"allOf": kept} if kept[1:] else kept[0] if kept else True


class Cases:
    """The cases of any part of `root`, a result of `enforceable`. `possible` says if some value fits a schema."""

    def __init__(self, root: Json, possible: Callable[[Json], bool]) -> None:
        self._definitions: Json = root["$defs"]
        self._possible = possible

    def of(self, schema: Schema) -> list[Case]:
        return [case for parts in self._branches(schema, ()) for case in self._by_type(parts)]

    def standalone(self, schema: Json) -> Json:
        """The schema with the definitions that it needs, and no others."""
        needed: Json = {}
        values: list[Any] = [schema]
        for value in values:  # which grows
            if isinstance(value, dict):
                name = str(value.get("$ref")).rpartition("/")[2]
                if name in self._definitions and name not in needed:
                    needed[name] = self._definitions[name]
                    values.append(needed[name])
                values += value.values()
            elif isinstance(value, list):
                values += value
        return schema | {"$defs": needed}

    def _branches(self, schema: Schema, followed: tuple[str, ...]) -> list[list[Json]]:
        """A value fits the schema if it fits every part of some branch."""
        if isinstance(schema, bool):
            return [[]] if schema else []
        factors = [[[{key: value for key, value in schema.items() if key not in _COMBINING}]]]
        factors += (self._branches(part, followed) for part in schema.get("allOf", ()))
        for keyword in ("anyOf", "oneOf"):  # llguidance takes a `oneOf` only if its branches share no value
            if keyword in schema:
                factors.append([branch for part in schema[keyword] for branch in self._branches(part, followed)])
        if name := schema.get("$ref", "").rpartition("/")[2]:
            factors.append([] if name in followed else self._branches(self._definitions[name], (*followed, name)))
        return [[part for branch in choice for part in branch if part] for choice in product(*factors)]

    def _by_type(self, parts: list[Json]) -> Iterator[Case]:
        types, values = list(TYPES.values()), None
        rest: list[Json] = []
        for part in map(dict, parts):
            named = part.pop("type", types)
            named = [named] if isinstance(named, str) else named
            types = [each for each in types if each in named or (each == "integer" and "number" in named)]
            if values is None and ("const" in part or "enum" in part):
                values = [part.pop("const")] if "const" in part else part.pop("enum")
            rest += [part] if part else []
        if values is None:
            cases = (Case(each, rest) for each in types if each != "integer" or "number" not in types)
            yield from (case for case in cases if not rest or self._fits_some(case.schema))
            return
        values = [int(each) if isinstance(each, float) and each.is_integer() else each for each in values]
        for kind in types:
            typed = [each for each in values if TYPES[type(each)] == kind]
            if kept := [each for each in typed if not rest or self._fits_some({"allOf": [{"const": each}, *rest]})]:
                yield Case(kind, [], kept)

    def _fits_some(self, schema: Json) -> bool:
        return self._possible(self.standalone(schema))
