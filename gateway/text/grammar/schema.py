"""Rewrites a JSON Schema with only the keywords that llguidance enforces exactly, or says which one it can't.

Every value that fits the result fits the original. Annotations and unknown keywords constrain nothing, and are
dropped; with them goes `x-guidance`, by which a client could switch llguidance's checks off.
"""

from typing import Any
from urllib.parse import unquote

from gateway.text.grammar.keywords import (
    HARMLESS,
    UNENFORCED,
    Schema,
    Unenforceable,
    exact,
    formats,
    plain_keywords,
    refuse,
)

MAX_DEPTH = 48  # of subschemas within each other, not counting `$ref`s; llguidance reads 128 levels of JSON
MAX_OPTIONAL = 1000  # properties of one object; any of them might come next, and each slows the mask


def enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    rewriter = _Rewriter(schema)
    root = rewriter.rewrite(schema, "#", 0)
    definitions = {}
    for number, (reference, tag) in enumerate(rewriter.references):  # the list grows as it is read
        definitions[str(number)] = _requiring(
            rewriter.rewrite(rewriter.resolve(reference, reference), reference, 0), tag
        )
    return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": definitions}


class _Rewriter:
    """One pass over a schema, into the form that llguidance enforces."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root
        self.references: list[tuple[str, str | None]] = []  # each with a property that its target must also require
        self._numbers: dict[tuple[str, str | None], int] = {}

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
                raise refuse(keyword, path, "is not supported. Leave it out, and check it in your own code")
        if schema is not self.root and _is_resource(schema) and "'$ref':" in str(schema):
            raise refuse("$id", path, "changes what a `$ref` within it means. Leave it out")

        def one(keyword: str) -> Schema:
            return self.rewrite(schema[keyword], f"{path}/{keyword}", depth + 1)

        def each(keyword: str) -> list[Schema]:
            if not isinstance(schema[keyword], list):
                raise refuse(keyword, path, "must be a list")
            return [self.rewrite(part, f"{path}/{keyword}/{at}", depth + 1) for at, part in enumerate(schema[keyword])]

        # Plain keywords go first and together: llguidance reads those on either side of an `anyOf` apart.
        out = plain_keywords(schema, path)
        for keyword in ("properties", "patternProperties"):
            if not isinstance(parts := schema.get(keyword, {}), dict):
                raise refuse(keyword, path, "must be an object")
            if parts:
                out[keyword] = {key: self.rewrite(parts[key], f"{path}/{keyword}/{key}", depth + 1) for key in parts}
        if len(out.get("properties", {}).keys() - out.get("required", [])) > MAX_OPTIONAL:
            raise refuse("properties", path, f"is past the limit of {MAX_OPTIONAL} that are not `required`")
        is_old_tuple = isinstance(schema.get("items"), list)
        if is_old_tuple and "prefixItems" in schema:
            raise refuse("items", path, "must be one schema beside `prefixItems`")
        firsts, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
        out |= {"prefixItems": each(firsts)} if firsts in schema else {}
        out |= {"items": one(rest)} if rest in schema else {}
        out |= {"additionalProperties": one("additionalProperties")} if "additionalProperties" in schema else {}

        parts = formats(schema, path) + (each("allOf") if "allOf" in schema else [])
        parts += [{"anyOf": each("anyOf")}] if "anyOf" in schema else []
        parts += [self._one_of(schema["oneOf"], each("oneOf"), path)] if "oneOf" in schema else []
        out |= {keyword: exact(schema[keyword], keyword, path) for keyword in ("const", "enum") if keyword in schema}
        if "$ref" in schema:
            self.resolve(schema["$ref"], path)
            out["$ref"] = self._define(schema["$ref"])
        if len(parts) == 1 and isinstance(parts[0], dict) and parts[0].keys() <= {"anyOf", "oneOf"}:
            return out | parts[0] if out.keys().isdisjoint(parts[0]) else out | {"allOf": parts}
        return out | {"allOf": parts} if parts else out

    def resolve(self, reference: Any, path: str) -> Any:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            raise refuse("$ref", path, 'must point into this schema, like "#/$defs/name"')
        target: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            if target is not self.root and _is_resource(target):
                raise refuse("$ref", path, "points into a schema that has its own `$id`. Leave that out")
            try:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                raise refuse("$ref", path, f"points to {reference[:200]}, which does not exist") from None
        return target

    def _define(self, reference: str, tag: str | None = None) -> str:
        if (reference, tag) not in self._numbers:
            self._numbers[reference, tag] = len(self.references)
            self.references.append((reference, tag))
        return f"#/$defs/{self._numbers[reference, tag]}"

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
                    return {"anyOf": [self._tagged(*pair, tag) for pair in zip(originals, branches, strict=True)]}
        return {"oneOf": branches}

    def _tagged(self, original: dict[str, Any], branch: Schema, tag: str) -> Schema:
        """Without its tag, a value might fit every branch. A recursive `$ref` can't have `required` beside it."""
        if "$ref" in original and isinstance(branch, dict):
            return branch | {"$ref": self._define(original["$ref"], tag)}
        return _requiring(branch, tag)

    def _follow(self, schema: Any, path: str) -> dict[str, Any]:
        if isinstance(schema, dict) and "$ref" in schema:
            schema = self.resolve(schema["$ref"], path)
        return schema if isinstance(schema, dict) else {}


def _requiring(schema: Schema, tag: str | None) -> Schema:
    if tag is None or not isinstance(schema, dict):
        return schema
    return schema | {"required": list(dict.fromkeys([*schema.get("required", []), tag]))}


def _is_resource(schema: Any) -> bool:
    return isinstance(schema, dict) and isinstance(name := schema.get("$id"), str) and not name.startswith("#")


def _are_distinct(schemas: list[dict[str, Any]]) -> bool:
    """Whether each lists its values, and no two share one."""
    lists = [[each["const"]] if "const" in each else each.get("enum") for each in schemas]
    values = [value for each in lists for value in (each if isinstance(each, list) else [[]])]
    return not any(isinstance(value, list | dict) for value in values) and len(set(values)) == len(values)
