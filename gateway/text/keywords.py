"""How llguidance stands to each of JSON Schema's keywords, from draft 4 to 2020-12."""

import math
from typing import Any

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
