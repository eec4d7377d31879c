"""Turns what clients send into Lark, and tries it in llguidance. It reads a question a line, and answers in kind.

It is a process of its own because llguidance can't be interrupted, and recurses as deep as a grammar's references
go: some short grammars would take gigabytes or overflow the stack. They end this process, and reach no worker.
"""

import faulthandler
import json
import re
import signal
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from gateway.text.grammar.cases import Cases
from gateway.text.grammar.keywords import JSON_STYLE, Unenforceable, blame, ends_in_escape
from gateway.text.grammar.notation import WRITERS
from gateway.text.grammar.quoted import as_one_terminal, ignores, quoted
from gateway.text.grammar.schema import enforceable
from workers.common.child import Parent
from workers.common.grammar import LIMITS, OPTIONS

CPU_SECONDS = 5
MEMORY_BYTES = 1 << 30
STACK_BYTES = 2 << 20  # well under that of a worker's thread, so what compiles here compiles there
TRIAL_BYTES = 16
PREFIX_BYTES = 64  # more than any marker that opens a thought
ALLOWED = 200  # a token's entry in `compute_logit_bias`; the others have 0

_QUOTED = re.compile(r'"(?:\\.|[^"\\\n])*"|(?:#|//).*|/(?:\\.|[^/\\])+/')
_UNSUPPORTED_OPTION = re.compile(r"[\[,]\s*(stop|max_tokens|temperature)\s*=")
_BYTES = LLTokenizer("byte")


def _json(schema: dict[str, Any]) -> str:
    expression = "%json " + json.dumps(enforceable(schema) | {"x-guidance": JSON_STYLE}, ensure_ascii=False)
    try:
        return _tried(expression)
    except Unenforceable as error:
        raise blame(str(error)) from None


def _regex(regex: str) -> str:
    if ends_in_escape(regex):
        raise Unenforceable("it ends in a backslash that escapes nothing.")
    return _tried(f"/{regex_to_lark(regex, 'dw')}/" if regex else '""')


def _choice(choices: list[str]) -> str:
    literals = (json.dumps(choice, ensure_ascii=False).replace("\x7f", r"\u007f") for choice in choices)
    return _tried(f"%lark {{\nstart: CHOICE\nCHOICE: {' | '.join(literals)}\n}}")


def _grammar(text: str) -> str:
    if "::=" in _QUOTED.sub("", text):
        text = _from_gbnf(text)
    if option := _UNSUPPORTED_OPTION.search(_QUOTED.sub("", text)):
        raise Unenforceable(f"the rule option `{option[1]}` is not supported. Leave it out.")
    if any("no tokenizer" in warning for warning in _validate(text)):  # alone, so that it can't close the braces below
        raise Unenforceable("it names a special token, which leaves no text in an answer. Leave that out.")
    return _tried(f"%lark {{\n{text}\n}}")


def _input_lark(syntax: str, definition: str) -> str:
    lark = f"start: {_regex(definition)}" if syntax == "regex" else definition
    _grammar(lark)  # first as the client wrote it, so that an error speaks of that
    return lark


def _input(source: list[str]) -> str:
    lark = _input_lark(*source)
    text = quoted(lark, _first_bytes, as_terminal=True)
    if ignores(lark) or LLMatcher.validate_grammar(text, limits=LIMITS):
        text = quoted(lark, _first_bytes, as_terminal=False)
    return _tried(" ".join([r'"{\"input\":" " "? "\""', f"%lark {{\n{text}\n}}", r'"\"" "}"']))


def _notated(source: list[Any]) -> str:
    """For a schema, or a custom tool's syntax and definition: the rule in a notation and its `ValueTypes`, as JSON."""
    (notation, *markers), tool = source
    if isinstance(tool, dict):
        _json(tool)
        schema = enforceable(tool)
        writer = WRITERS[notation](Cases(schema, _possible), *markers)
        expression = writer.arguments(schema)
    else:
        lark, writer = _input_lark(*tool), WRITERS[notation](Cases({"$defs": {}}, _possible), *markers)
        terminal = as_one_terminal(lark)
        is_terminal = not (ignores(lark) or LLMatcher.validate_grammar(f"start: TEXT\n{terminal}", limits=LIMITS))
        expression = writer.only_input(terminal if is_terminal else lark, is_terminal)
    try:
        _tried(re.sub(r"<\[\d+\]>", "<[256]>", expression))  # a special token of the tokenizer that is here
    except Unenforceable as error:
        raise blame(str(error)) from None
    return json.dumps([expression, *writer.types])


def _possible(schema: dict[str, Any]) -> bool:
    complaint = LLMatcher.validate_grammar(f"start: %json {json.dumps(schema, ensure_ascii=False)}", limits=LIMITS)
    return "Unsatisfiable" not in complaint


@lru_cache(maxsize=1024)
def _first_bytes(regex: str) -> bytes:
    bias = _matcher(f"/{regex}/").compute_logit_bias()
    return bytes(byte for byte in range(255) if bias[byte] == ALLOWED)


def _from_gbnf(text: str) -> str:
    def spell(escape: re.Match[str]) -> str:  # the converter garbles these escapes
        if escape[0] == "\\\\":
            return escape[0]
        code = int(escape[0][2:], 16)
        return f"\\x{code:02x}" if code < 0x80 else chr(code).encode().decode()

    try:
        lark = gbnf_to_lark(re.sub(r"\\\\|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}", spell, text))
    except Exception as error:  # it raises plain Exceptions
        raise Unenforceable(f"it is not valid GBNF: {str(error)[:300]}") from None
    # Each terminal takes all the text it can, so `word "ing"` would never end. As one terminal, a grammar is exact.
    single = re.sub(r"(?m)^start:", "start: WHOLE-TEXT\nWHOLE-TEXT:", lark)
    return lark if LLMatcher.validate_grammar(single, limits=LIMITS) else single  # a recursive one can't be


def _whole(grammar: str) -> str:
    """Check that a request's rules, put together, are still within the limits."""
    _validate(grammar)
    return ""


def _prefix(expression: str) -> str:
    matcher, prefix = _matcher(expression), bytearray()
    while len(prefix) < PREFIX_BYTES and not matcher.is_accepting():
        bias = matcher.compute_logit_bias()[:255]
        if bias.count(ALLOWED) != 1:
            break
        prefix.append(bias.index(ALLOWED))
        matcher.consume_token(prefix[-1])
    return prefix.decode(errors="ignore")


def _matcher(expression: str) -> LLMatcher:
    return LLMatcher(_BYTES, f"{OPTIONS}start: {expression}", log_level=0, limits=LIMITS)


def _validate(grammar: str) -> list[str]:
    """Check a grammar, and return its warnings."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"//\n{grammar}", limits=LIMITS)  # never its JSON form
    if failed:
        line = re.match(r"(?:at )?(\d+)\(", messages[0])
        raise Unenforceable((f"line {int(line[1]) - 1}: " if line else "") + _brief(messages[0]))
    return messages


def _tried(expression: str) -> str:
    matcher = _matcher(expression)
    if matcher.is_error():
        raise Unenforceable(_brief(matcher.get_error()))
    step = 0
    while step < TRIAL_BYTES:  # some grammars compile, and pass a limit as soon as they are used
        byte = matcher.compute_logit_bias().find(ALLOWED, 0, 255)
        if byte < 0 or not matcher.consume_token(byte):
            break
        step += 1
    error = matcher.get_error()
    if "NoExtension" in error and not step:
        raise Unenforceable("no text matches it.")
    if error and "NoExtension" not in error:
        raise Unenforceable(f"it has too many alternatives at once: {_brief(error)}")
    return expression


def _brief(message: str) -> str:
    """A complaint without its positions and quoted lines, which are those of a text that the client never saw."""
    lines = (line.strip() for line in message.splitlines() if not re.match(r"\s*(\d+ \||\^+\s*$)", line))
    text = re.sub(r"(at )?\d+\(\d+\): |failed to compile JSON schema: ", "", " ".join(filter(None, lines)))
    return (text if len(text) < 400 else f"{text[:200]} ... {text[-200:]}").rstrip(".") + "."


KINDS: dict[str, Callable[[Any], str]] = {
    "json": _json,
    "regex": _regex,
    "choice": _choice,
    "grammar": _grammar,
    "input": _input,
    "notated": _notated,
    "prefix": _prefix,
    "whole": _whole,
}


def _end_after(seconds: int) -> None:
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
    else:  # by the clock, which is harsher on a busy machine
        faulthandler.dump_traceback_later(seconds, exit=True)


def _serve(parent: Parent) -> None:
    parent.report()  # ready
    while question := parent.receive():
        _end_after(CPU_SECONDS)
        kind, source = question
        try:
            good, text = True, KINDS[kind](source)
        except Unenforceable as error:
            good, text = False, str(error)
        faulthandler.cancel_dump_traceback_later()
        parent.report(good=good, text=text)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when the gateway closes the pipe
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES if hard < 0 else min(hard, MEMORY_BYTES), hard))
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_serve, args=[Parent()])
    thread.start()
    thread.join()


if __name__ == "__main__":
    main()
