"""How llguidance stands to each of JSON Schema's keywords, from draft 4 to 2020-12."""

import math
import re
from typing import Any

Schema = dict[str, Any] | bool

MAX_ITEMS = 10_000  # each one allowed is a piece of the grammar
LARGEST = 9e18  # llguidance needs bounds within 64 bits; a wider one, like a float's largest, is drawn in to this

JSON_STYLE = {
    # Free whitespace lets a model that is unsure pad its answer up to `max_tokens`.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # No \u: with it an extra key could spell a declared one, and replace its value with one of any type.
    "json_allowed_escapes": 'nrbtf\\"',
}

UNENFORCED = {
    *("not", "if", "then", "else"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
}
# The values with which they ask for nothing.
HARMLESS: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
}

COUNTS = ("minItems", "maxItems", "minProperties", "maxProperties", "minLength", "maxLength")
# Each with the direction that tightens it.
BOUNDS = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}

FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# The rest of the standard's. A name that is in neither list, like "int32" or "password", is an annotation.
OTHER_FORMATS = {
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
}

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,20}"  # with two hyphens it might have to be valid Punycode
# llguidance's own allow the year 0, February 29 of any year, second 60 of any minute, and a host name of any length.
NARROWER: dict[str, dict[str, Any]] = {
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{_DATE}T{_TIME}$"},
    "hostname": {"pattern": rf"^{_LABEL}(\.{_LABEL}){{0,5}}$"},
}

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_URI_TEXT = r"([\w.~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
_URI_PATH = rf"//([\w.~-]+(:\d+)?)?(/{_URI_TEXT}*)*|/?{_URI_TEXT}+(/{_URI_TEXT}*)*"
# The other formats, or their usual part, for strings outside JSON, where llguidance has none.
PATTERNS = {
    "duration": rf"^P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)$",
    "email": rf"^[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL}){{0,5}}$",
    "ipv4": rf"^{_BYTE}(\.{_BYTE}){{3}}$",
    "ipv6": f"^({_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,2}})?::({_GROUP}(:{_GROUP}){{0,3}})?)$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "uri": rf"^[a-zA-Z][a-zA-Z0-9+.-]*:({_URI_PATH})(\?({_URI_TEXT}|[/?])*)?(#({_URI_TEXT}|[/?])*)?$",
}

# What llguidance says, and what the client is told; {} is its own message.
SYMPTOMS = (
    ("^oneOf constraints", "a value might fit two branches of a `oneOf`. Use `anyOf`, or give each branch a tag."),
    ("^circular references", "a `$ref` that leads back to itself can't be combined with other keywords."),
    ("^no text matches", "no value fits it. Look for a `$ref` that leads only to itself."),
    ("(?i)disjoint", "the patterns of `patternProperties` must not overlap: {}"),
    ("^Failed to generate regex for", "`minimum` or `maximum` is out of range: {}"),
    ("(?i)regex", "a `pattern`, or a key of `patternProperties`, is not supported: {}"),
    ("(?i)^unsatisfiable|^All options|^required", "no value fits it: {}"),
)


class Unenforceable(Exception):
    """A refused grammar. Its message ends the sentence "It can't be enforced: ..."."""


def blame(message: str) -> Unenforceable:
    """llguidance's complaint about a rewritten schema, with the keyword that causes it."""
    advice = next((advice for symptom, advice in SYMPTOMS if re.search(symptom, message)), "{}")
    return Unenforceable(advice.format(message))


def ends_in_escape(regex: str) -> bool:
    """Whether a last backslash escapes nothing, which llguidance would drop."""
    return (len(regex) - len(regex.rstrip("\\"))) % 2 == 1


def refuse(keyword: str, path: str, why: str) -> Unenforceable:
    return Unenforceable(f"`{keyword}` at {path[-200:]} {why}.")


def plain_keywords(schema: dict[str, Any], path: str) -> dict[str, Any]:
    out = {key: schema[key] for key in ("type", "required", "pattern", "multipleOf", *BOUNDS, *COUNTS) if key in schema}
    if not isinstance(required := out.get("required", []), list) or not all(isinstance(key, str) for key in required):
        raise refuse("required", path, "must be a list of names")
    if not isinstance(pattern := out.get("pattern", ""), str) or ends_in_escape(pattern):
        raise refuse("pattern", path, "must be a regular expression")
    for keyword in COUNTS:
        if type(count := out.get(keyword, 0)) not in (int, float) or count < 0 or count % 1:
            raise refuse(keyword, path, "must be a whole number, 0 or more")
        if count > (limit := 2**31 - 1 if keyword.endswith("Length") else MAX_ITEMS):
            raise refuse(keyword, path, f"is past the limit of {limit}. Lower it or leave it out")
        out |= {keyword: int(count)} if keyword in out else {}
    if out.get("minProperties", 0) > len(set(required)) + 1:  # a grammar can't keep a key from coming twice
        raise refuse("minProperties", path, "may be at most one more than the number of `required` names")
    if type(step := out.get("multipleOf", 1)) not in (int, float) or not 0 < step < 2**31 or step * 256 % 1:
        why = "must be a positive whole number, or a binary fraction like 0.25: as floats, 0.3 is no multiple of 0.1"
        raise refuse("multipleOf", path, why)
    for keyword, inward in BOUNDS.items():
        if not isinstance(bound := out.get(keyword, 0), int | float):  # draft 4's true and false are ints too
            raise refuse(keyword, path, "must be a number")
        if abs(bound) > LARGEST:
            if bound * inward > 0:
                raise refuse(keyword, path, f"leaves only numbers beyond the limit of {LARGEST:.0e}")
            out[keyword] = math.copysign(LARGEST, bound)
        elif float(bound) != bound:  # llguidance would round it either way
            out[keyword] = math.nextafter(math.nextafter(bound, inward), inward)
    return out


def formats(schema: dict[str, Any], path: str) -> list[Schema]:
    if not isinstance(name := schema.get("format", ""), str) or name in OTHER_FORMATS:
        raise refuse("format", path, f"is not supported with this value. Use `pattern`, or {', '.join(FORMATS)}")
    return [NARROWER.get(name, {"format": name})] if name in FORMATS else []


def exact(value: Any, keyword: str, path: str) -> Any:
    if type(value) is int and abs(value) > 2**53:
        raise refuse(keyword, path, "has an integer beyond 2^53, which would lose digits. Make it a string")
    if isinstance(value, str) and re.search(r"[\x00-\x07\x0b\x0e-\x1f\x7f]", value):
        raise refuse(keyword, path, "has a control character that needs a \\u escape. Leave it out")
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        exact(part, keyword, path)
    return value
