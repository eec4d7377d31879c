"""From a tool's `parameters` to the rule that its arguments follow."""

import logging
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import orjson

from gateway.errors import ApiError
from gateway.text.grammar.keywords import BOUNDS, COUNTS, UNENFORCED
from gateway.text.grammar.rules import Rule, json_rule, notated_rule
from workers.common.fair_pool import in_thread

log = logging.getLogger("baton")

Json = dict[str, Any]

# Beside these, a schema's `properties` need not be all that it allows.
_OPEN_ENDED = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}
_OPEN_ENDED |= {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentRequired", "dependentSchemas", "dependencies"}
# What a tool that isn't strict can do without. A fault in any other keyword is a mistake, and is refused.
_SPARE = {*UNENFORCED, *BOUNDS, *COUNTS, "format", "pattern", "patternProperties", "multipleOf", "oneOf"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}  # their keys are names, not keywords
_DATA = {"const", "enum", "default", "examples"}
# The lexer needs new states for each character that it counts, and runs out of them after 12,000 to 30,000.
_MOST_COUNTED = 9999
_LONG_LIMIT = re.compile(rb'"maxLength":\d{5}')


async def arguments_rule(name: str, parameters: Json, strict: bool, notation: list[Any] | None, param: str) -> Rule:
    """The rule for a tool's arguments, as JSON or in a style's `notation`.

    Unless it is strict, what can't be enforced is left out, since agents send schemas that they didn't write.
    """
    schema, dropped = _closed(parameters), list[str]()
    if not strict and _LONG_LIMIT.search(orjson.dumps(schema)):
        schema = await in_thread(_without, "maxLength", schema, _is_too_long)
        dropped.append(f"a maxLength over {_MOST_COUNTED}")
    while True:
        try:
            rule = await (notated_rule(notation, schema, param) if notation else json_rule(schema, param))
        except ApiError as error:
            looser = None if strict else await in_thread(_loosened, schema, str(error))
            if looser is None:
                raise
            dropped.append(looser[0])
            schema = looser[1]
        else:
            if dropped:
                _warn_once(name, ", ".join(dropped))
            return rule


def without_nulls(schema: Any) -> Any:
    """The schema without the keywords that are null, which is how some languages write one that is unset."""
    if isinstance(schema, list):
        return list(map(without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            kept[key] = {name: without_nulls(each) for name, each in value.items()}
        elif value is not None or key in ("const", "default"):
            kept[key] = value if key in _DATA else without_nulls(value)
    return kept


def _loosened(schema: Json, complaint: str) -> tuple[str, Json] | None:
    """The keyword that is blamed, and the schema without it."""
    blamed = _SPARE.intersection(re.findall(r"`([$\w]+)`", complaint.partition(": ")[2].split(". ")[0]))
    return next(((word, new) for word in sorted(blamed) if (new := _without(word, schema)) != schema), None)


@lru_cache(maxsize=1024)
def _warn_once(name: str, keywords: str) -> None:
    log.warning("The arguments of the tool %r are not held to %s. With `strict`, it would be refused.", name, keywords)


def _closed(parameters: Json) -> Json:
    """The schema, closed: a function takes no arguments but those that it lists, unless its schema says so."""
    schema = parameters | {"type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    complete = isinstance(listed, dict) and isinstance(required, list) and set(map(str, required)) <= set(listed)
    return schema | {"additionalProperties": False} if complete and _OPEN_ENDED.isdisjoint(schema) else schema


def _is_too_long(limit: Any) -> bool:
    return isinstance(limit, int | float) and limit > _MOST_COUNTED


def _without(keyword: str, schema: Any, where: Callable[[Any], bool] = lambda value: True) -> Any:
    if isinstance(schema, list):
        return [_without(keyword, each, where) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            kept[key] = {name: _without(keyword, each, where) for name, each in value.items()}
        else:
            kept[key] = value if key in _DATA else _without(keyword, value, where)
    if keyword in kept and where(kept[keyword]):
        value = kept.pop(keyword)
        if keyword == "oneOf":
            kept.setdefault("anyOf", value)
        elif keyword == "patternProperties":
            kept.pop("additionalProperties", None)  # it would now forbid the keys that the patterns allowed
    return kept
