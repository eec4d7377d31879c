"""Rewrites a JSON Schema with only the keywords that llguidance enforces exactly, or says which one it can't.

Every value that fits the result fits the original. Annotations and unknown keywords constrain nothing, and are
dropped; with them goes `x-guidance`, by which a client could switch llguidance's checks off.
"""

import math
import re
from typing import Any
from urllib.parse import unquote

from gateway.text.keywords import BOUNDS, COUNTS, FORMATS, HARMLESS, NARROWER, OTHER_FORMATS, SYMPTOMS, UNENFORCED

MAX_DEPTH = 48  # of subschemas within each other, not counting `$ref`s; llguidance reads 128 levels of JSON
MAX_ITEMS = 10_000  # each one allowed is a piece of the grammar
MAX_OPTIONAL = 1000  # properties of one object; any of them might come next, and each slows the mask

Schema = dict[str, Any] | bool


class Unenforceable(Exception):
    """Its message ends the sentence "It can't be enforced: ..."."""


def enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    rewriter = _Rewriter(schema)
    root = rewriter.rewrite(schema, "#", 0)
    definitions = {}
    for number, reference in enumerate(rewriter.references):  # the list grows as it is read
        definitions[str(number)] = rewriter.rewrite(rewriter.resolve(reference, reference), reference, 0)
    return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": definitions}


def blame(message: str) -> Unenforceable:
    """llguidance's complaint about a rewritten schema, with the keyword that causes it."""
    advice = next((advice for symptom, advice in SYMPTOMS if re.search(symptom, message)), "{}")
    return Unenforceable(advice.format(message))


def ends_in_escape(regex: str) -> bool:
    """llguidance would drop a last backslash that escapes nothing."""
    return (len(regex) - len(regex.rstrip("\\"))) % 2 == 1


def _refuse(keyword: str, path: str, why: str) -> Unenforceable:
    return Unenforceable(f"`{keyword}` at {path[-200:]} {why}.")


class _Rewriter:
    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root
        self.references: list[str] = []
        self._numbers: dict[str, int] = {}

    def rewrite(self, schema: Any, path: str, depth: int) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise Unenforceable(f"{path[-200:]} must be a schema: an object, true or false.")
        if depth > MAX_DEPTH:
            raise Unenforceable(f"it is nested deeper than the limit of {MAX_DEPTH} levels. Use `$defs` and `$ref`.")
        if schema.get("not") in ({}, True):
            return False
        for keyword in schema:
            if keyword in UNENFORCED and schema[keyword] not in HARMLESS.get(keyword, ()):
                raise _refuse(keyword, path, "is not supported. Leave it out, and check it in your own code")
        if schema is not self.root and _is_resource(schema) and "'$ref':" in str(schema):
            raise _refuse("$id", path, "changes what a `$ref` within it means. Leave it out")

        def one(keyword: str) -> Schema:
            return self.rewrite(schema[keyword], f"{path}/{keyword}", depth + 1)

        def each(keyword: str) -> list[Schema]:
            if not isinstance(schema[keyword], list):
                raise _refuse(keyword, path, "must be a list")
            return [self.rewrite(part, f"{path}/{keyword}/{at}", depth + 1) for at, part in enumerate(schema[keyword])]

        # Plain keywords go first and together: llguidance reads those on either side of an `anyOf` apart.
        out = _plain_keywords(schema, path)
        for keyword in ("properties", "patternProperties"):
            if not isinstance(parts := schema.get(keyword, {}), dict):
                raise _refuse(keyword, path, "must be an object")
            if parts:
                out[keyword] = {key: self.rewrite(parts[key], f"{path}/{keyword}/{key}", depth + 1) for key in parts}
        if len(out.get("properties", {}).keys() - out.get("required", [])) > MAX_OPTIONAL:
            raise _refuse("properties", path, f"is past the limit of {MAX_OPTIONAL} that are not `required`")
        is_old_tuple = isinstance(schema.get("items"), list)
        if is_old_tuple and "prefixItems" in schema:
            raise _refuse("items", path, "must be one schema beside `prefixItems`")
        firsts, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
        out |= {"prefixItems": each(firsts)} if firsts in schema else {}
        out |= {"items": one(rest)} if rest in schema else {}
        out |= {"additionalProperties": one("additionalProperties")} if "additionalProperties" in schema else {}

        parts = _format(schema, path) + (each("allOf") if "allOf" in schema else [])
        parts += [{"anyOf": each("anyOf")}] if "anyOf" in schema else []
        parts += [self._one_of(schema["oneOf"], each("oneOf"), path)] if "oneOf" in schema else []
        out |= {keyword: _exact(schema[keyword], keyword, path) for keyword in ("const", "enum") if keyword in schema}
        if "$ref" in schema:
            self.resolve(reference := schema["$ref"], path)
            if reference not in self._numbers:
                self._numbers[reference] = len(self.references)
                self.references.append(reference)
            out["$ref"] = f"#/$defs/{self._numbers[reference]}"
        if len(parts) == 1 and isinstance(parts[0], dict) and parts[0].keys() <= {"anyOf", "oneOf"}:
            return out | parts[0] if out.keys().isdisjoint(parts[0]) else out | {"allOf": parts}
        return out | {"allOf": parts} if parts else out

    def resolve(self, reference: Any, path: str) -> Any:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            raise _refuse("$ref", path, 'must point into this schema, like "#/$defs/name"')
        target: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            if target is not self.root and _is_resource(target):
                raise _refuse("$ref", path, "points into a schema that has its own `$id`. Leave that out")
            try:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                raise _refuse("$ref", path, f"points to {reference[:200]}, which does not exist") from None
        return target

    def _one_of(self, originals: list[Any], branches: list[Schema], path: str) -> dict[str, Any]:
        """`anyOf`, where no value can fit two branches. llguidance proves that too, but never through a `$ref`."""
        targets = [self._follow(branch, path) for branch in originals]
        if _are_distinct(targets):
            return {"anyOf": branches}
        if targets and all(
            each.get("type") == "object" and isinstance(each.get("properties"), dict) for each in targets
        ):
            for tag in targets[0]["properties"]:
                if _are_distinct([self._follow(each["properties"].get(tag), path) for each in targets]):
                    tagged = [isinstance(names := each.get("required"), list) and tag in names for each in targets]
                    pairs = zip(branches, tagged, strict=True)
                    return {"anyOf": [one if has else {"allOf": [one, {"required": [tag]}]} for one, has in pairs]}
        return {"oneOf": branches}

    def _follow(self, schema: Any, path: str) -> dict[str, Any]:
        if isinstance(schema, dict) and "$ref" in schema:
            schema = self.resolve(schema["$ref"], path)
        return schema if isinstance(schema, dict) else {}


def _is_resource(schema: Any) -> bool:
    return isinstance(schema, dict) and isinstance(name := schema.get("$id"), str) and not name.startswith("#")


def _are_distinct(schemas: list[dict[str, Any]]) -> bool:
    """Whether each lists its values, and no two share one."""
    lists = [[each["const"]] if "const" in each else each.get("enum") for each in schemas]
    values = [value for each in lists for value in (each if isinstance(each, list) else [[]])]
    return not any(isinstance(value, list | dict) for value in values) and len(set(values)) == len(values)


def _plain_keywords(schema: dict[str, Any], path: str) -> dict[str, Any]:
    out = {key: schema[key] for key in ("type", "required", "pattern", "multipleOf", *BOUNDS, *COUNTS) if key in schema}
    if not isinstance(required := out.get("required", []), list) or not all(isinstance(key, str) for key in required):
        raise _refuse("required", path, "must be a list of names")
    if not isinstance(pattern := out.get("pattern", ""), str) or ends_in_escape(pattern):
        raise _refuse("pattern", path, "must be a regular expression")
    for keyword in COUNTS:
        if type(count := out.get(keyword, 0)) not in (int, float) or count < 0 or count % 1:
            raise _refuse(keyword, path, "must be a whole number, 0 or more")
        if count > (limit := 2**31 - 1 if keyword.endswith("Length") else MAX_ITEMS):
            raise _refuse(keyword, path, f"is past the limit of {limit}. Lower it or leave it out")
        out |= {keyword: int(count)} if keyword in out else {}
    if out.get("minProperties", 0) > len(set(required)) + 1:  # a grammar can't keep a key from coming twice
        raise _refuse("minProperties", path, "may be at most one more than the number of `required` names")
    if type(step := out.get("multipleOf", 1)) not in (int, float) or not 0 < step < 2**31 or step * 256 % 1:
        why = "must be a positive whole number, or a binary fraction like 0.25: as floats, 0.3 is no multiple of 0.1"
        raise _refuse("multipleOf", path, why)
    for keyword, inward in BOUNDS.items():
        if type(bound := out.get(keyword)) is int and float(bound) != bound:  # llguidance would round it either way
            out[keyword] = math.nextafter(math.nextafter(bound, inward), inward)
    return out


def _format(schema: dict[str, Any], path: str) -> list[Schema]:
    if not isinstance(name := schema.get("format", ""), str) or name in OTHER_FORMATS:
        raise _refuse("format", path, f"is not supported with this value. Use `pattern`, or {', '.join(FORMATS)}")
    return [NARROWER.get(name, {"format": name})] if name in FORMATS else []


def _exact(value: Any, keyword: str, path: str) -> Any:
    if type(value) is int and abs(value) > 2**53:
        raise _refuse(keyword, path, "has an integer beyond 2^53, which would lose digits. Make it a string")
    if isinstance(value, str) and re.search(r"[\x00-\x07\x0b\x0e-\x1f\x7f]", value):
        raise _refuse(keyword, path, "has a control character that needs a \\u escape. Leave it out")
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _exact(part, keyword, path)
    return value
