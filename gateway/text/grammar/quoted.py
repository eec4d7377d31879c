"""Rewrites a Lark grammar or a regex, so that it matches its texts as they are written inside a call's string.

Most models are trained to write a call's arguments as JSON, so that is where a custom tool's free-form input goes.
"""

import json
import re
from collections.abc import Callable

from gateway.text.grammar.keywords import Unenforceable

FirstBytes = Callable[[str], bytes]  # the bytes with which a regex's matches can begin

_ESCAPED = '"\\\n\r\t\b\f'  # JSON spells the other control characters with \u, which no answer uses
_LARK_TOKEN = re.compile(
    r"""(?P<comment>(?:\#|//).*|->[ ]*\w+)
    |%import[ ]+common(?:\.(?P<imported>\w+)(?:[ ]*->[ ]*(?P<alias>\w+))?|[ ]*\((?P<several>[\w, ]+)\))
    |(?P<directive>%\w+|[&~](?![ ]*\d))
    |(?P<low>"(?:\\.|[^"\\\n])+")[ ]*\.\.[ ]*(?P<high>"(?:\\.|[^"\\\n])+")
    |(?P<string>"(?:\\.|[^"\\\n])*")(?P<any_case>i\b)?
    |/(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[imsu]*)
    |(?:^[ ]*[?!])?(?P<name>[A-Za-z_]\w*(?:-\w+)*)""",
    re.VERBOSE | re.MULTILINE,
)
_REGEX_TOKEN = re.compile(
    r"""(?P<open>\((?:\?P?<\w+>|\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?(?P<scope>[:)]))?)
    |(?P<syntax>[)|*+?^$]|\{[\d, ]+\}|\\[Az])
    |\[\^?\]?(?:\[:\^?\w+:\]|\[(?:\\.|[^\]\\])*\]|\\.|[^\]\\])*\]
    |\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\.|.""",
    re.VERBOSE | re.DOTALL,
)
# Those of Lark's common terminals that hold characters which JSON escapes.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
}


def quoted(grammar: str, first_bytes: FirstBytes, as_terminal: bool) -> str:
    """The rewritten grammar. `as_terminal` makes all of it one terminal, which a recursive one can't be.

    That form is exact. In the other, a terminal that may go on with one escape can't be followed by another escape,
    since the lexer commits itself at the backslash.
    """
    names: dict[str, str] = {}

    def name(old: str) -> str:
        return names.setdefault(old, f"PART_{len(names)}") if as_terminal else old

    def regex(source: str) -> str:
        return f"/{_quoted_regex(source, first_bytes)}/"

    def imported(source: str, alias: str) -> str:
        if source.endswith("COMMENT"):
            raise Unenforceable(f"common.{source} is not supported in a tool's grammar. Define it there.")
        if source in _COMMON:
            return f"{name(alias)}: {regex(_COMMON[source])}"
        return f"%import common.{source} -> {name(alias)}"

    def rewrite(token: re.Match[str]) -> str:
        if token["comment"]:
            return ""
        if token["imported"]:
            return imported(token["imported"], token["alias"] or token["imported"])
        if token["several"]:
            return "\n".join(imported(each, each) for each in re.findall(r"\w+", token["several"]))
        if token["directive"]:
            if token[0] != "%ignore":
                raise Unenforceable(f"`{token[0]}` is not supported in a tool's grammar. Leave it out.")
            return token[0]
        if token["low"]:
            return regex(f"[{_literal(token['low'])}-{_literal(token['high'])}]")
        if token["string"]:
            text = _literal(token["string"])
            return regex(f"(?i:{text})" if token["any_case"] else text) if text else '""'
        if token["regex"]:
            return regex(f"(?{token['flags']}:{token['regex']})")
        return name(token["name"])

    rewritten = _LARK_TOKEN.sub(rewrite, grammar)
    return f"start: {name('start')}\n{rewritten}" if as_terminal else rewritten


def ignores(grammar: str) -> bool:
    """Whether it has an `%ignore`, which has no effect inside a terminal."""
    return any(token["directive"] == "%ignore" for token in _LARK_TOKEN.finditer(grammar))


def as_one_terminal(grammar: str) -> str:
    """For a string that has no escapes: the grammar as the terminal `TEXT`, if it can be one."""
    names = {"start": "TEXT"}

    def name(old: str) -> str:
        return names.setdefault(old, f"INPUT_{len(names)}")

    def rewrite(token: re.Match[str]) -> str:
        if token["imported"]:
            return f"%import common.{token['imported']} -> {name(token['alias'] or token['imported'])}"
        if token["several"]:
            return "\n".join(f"%import common.{each} -> {name(each)}" for each in re.findall(r"\w+", token["several"]))
        if token["directive"] and token[0] not in ("%ignore", "&", "~"):
            raise Unenforceable(f"`{token[0]}` is not supported in a tool's grammar. Leave it out.")
        return "" if token["comment"] else name(token["name"]) if token["name"] else token[0]

    return _LARK_TOKEN.sub(rewrite, grammar)


def whole_match(pattern: str) -> str:
    """The regex for all of a string in which a schema's `pattern` finds a match."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _REGEX_TOKEN.finditer(pattern):
        depth += bool(token["open"] and token["scope"] != ")") - (token[0] == ")")
        if token[0] == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token[0])

    def padded(parts: list[str]) -> str:
        at = int(bool(parts) and parts[0].startswith("(?") and parts[0].endswith(")"))  # flags come first
        begins, ends = parts[at : at + 1] in (["^"], [r"\A"]), parts[-1:] in (["$"], [r"\z"])
        inner = "".join([*parts[:at], *parts[at + begins : len(parts) - ends]])
        return f"{'' if begins else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}"

    return "|".join(map(padded, branches))


def _literal(string: str) -> str:
    """The regex for a string of Lark's."""
    as_json = re.sub(r"\\\\|\\x", lambda escape: r"\u00" if escape[0] == r"\x" else escape[0], string)
    try:
        text = json.loads(as_json, strict=False)
    except ValueError:
        raise Unenforceable(f"the string {string[:100]} has an escape that is not JSON's.") from None
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)


def _quoted_regex(source: str, first_bytes: FirstBytes) -> str:
    parts, dot_all = [], [False]  # the flag `s`, in each group that is open
    for token in _REGEX_TOKEN.finditer(source):
        part = token[0]
        if token["open"]:
            if "x" in (token["on"] or ""):
                raise Unenforceable("the regex flag `x` is not supported in a tool's grammar. Leave it out.")
            flag = "s" in (token["on"] or "") or (dot_all[-1] and "s" not in (token["off"] or ""))
            dot_all[len(dot_all) - (token["scope"] == ")") :] = [flag]
        elif token["syntax"]:
            if part == ")" and len(dot_all) > 1:
                dot_all.pop()
        elif not part.isalnum():
            part = _quoted_character((r"[\s\S]" if dot_all[-1] else r"[^\n]") if part == "." else part, first_bytes)
        parts.append(part)
    return "".join(parts)


def _quoted_character(atom: str, first_bytes: FirstBytes) -> str:
    """For a regex that matches one character: those of its matches that JSON leaves alone, and the others' escapes."""
    matched = first_bytes(atom)
    if all(byte >= 0x20 and byte not in b'"\\' for byte in matched):
        return atom
    escapes = [r"\\" + json.dumps(char)[2].replace("\\", r"\\") for char in _ESCAPED if ord(char) in matched]
    return "(?:" + "|".join([rf'[{atom}&&[^"\\\x00-\x1f]]', *escapes]) + ")"
