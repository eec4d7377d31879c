"""Checked grammars, in llguidance's Lark. Whatever can't be enforced is refused here, before the 200."""

import atexit
import hashlib
import re
import signal
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import orjson

from gateway.errors import ApiError
from gateway.text.grammar.notation import ValueTypes
from gateway.text.vocabulary import Vocabulary
from workers.common.child import Child, ChildExited
from workers.common.fair_pool import FairPool
from workers.common.grammar import DROPS_SPACE

MAX_SOURCE = 1 << 20  # bytes of one schema, regex, list of choices or grammar
MAX_COMPOSED = 4 << 20  # and of all that one request has
CACHE_BYTES = 32 << 20
ENTRY_BYTES = 256  # what a cache entry takes besides its text
FROZEN_SECONDS = 60  # a checker that takes this long is getting no CPU, since its own limit on that is far lower

# How a checker ends at its limits: of time; of stack; and of memory, in Rust and in Python.
_OUT_OF_TIME = 1 if sys.platform == "win32" else -signal.SIGPROF
_AT_A_LIMIT = (_OUT_OF_TIME, -signal.SIGSEGV, -getattr(signal, "SIGBUS", 0), -signal.SIGABRT, 0)
_TOO_HARD = "compiling it passed the limit on time, memory or depth of references. Simplify it."


@dataclass(frozen=True)
class Rule:
    """A checked piece of a grammar."""

    expression: str  # can stand on a rule's right-hand side, and needs no other definition
    prefix: str = ""  # text with which every match begins, up to a few dozen bytes; not worked out for JSON
    types: ValueTypes | None = None  # of a call's arguments that aren't JSON


async def json_rule(schema: dict[str, Any], param: str) -> Rule:
    """The rule for JSON on one line, with at most one space after each comma and colon."""
    return Rule(await _CHECKER.ask("json", schema, param))


async def regex_rule(regex: str, param: str) -> Rule:
    return await _text_rule("regex", regex, param)


async def choice_rule(choices: list[str], param: str) -> Rule:
    return await _text_rule("choice", choices, param)


async def grammar_rule(grammar: str, param: str) -> Rule:
    """The rule for a client's grammar, in GBNF or Lark."""
    return await _text_rule("grammar", grammar, param)


async def input_rule(syntax: str, definition: str, param: str) -> Rule:
    """The rule for a custom tool's arguments: `{"input": "..."}`, whose string matches a Lark grammar or a regex."""
    return Rule(await _CHECKER.ask("input", [syntax, definition], param))


async def notated_rule(notation: list[Any], source: dict[str, Any] | tuple[str, str], param: str) -> Rule:
    """As `json_rule` or `input_rule`, in another notation: a writer's name and its markers."""
    expression, *types = orjson.loads(await _CHECKER.ask("notated", [notation, source], param))
    return Rule(expression, types=ValueTypes(*types))


async def _text_rule(kind: str, source: Any, param: str) -> Rule:
    expression = await _CHECKER.ask(kind, source, param)
    return Rule(expression, await _CHECKER.ask("prefix", expression, param, MAX_COMPOSED))


async def compose(
    lark: str, rules: dict[str, Rule], vocabulary: Vocabulary, param: str, *, continues_text: bool = False
) -> str:
    """The text for `GenerateRequest.grammar`. `lark` has a `start` rule, and refers to `rules` by their names.

    It may name a special token as `<[id]>`. It needn't name the stop token, which may come wherever `start` can end.
    `continues_text` is as for the answer's `Detokenizer`.
    """
    if any(int(index) >= len(vocabulary.pieces) for index in re.findall(r"(?<!\S)<\[(\d+)\]>(?!\S)", lark)):
        raise ApiError(f"`{param}` needs a token that this model's vocabulary lacks.", param)
    grammar = "\n".join([lark, *(f"{name}: {rule.expression}" for name, rule in rules.items())])
    await _CHECKER.ask("whole", grammar, param, MAX_COMPOSED)
    return DROPS_SPACE + grammar if vocabulary.strips_space and not continues_text else grammar


class _Checker:
    """Asks `gateway.text.grammar.checker` processes, which start when first needed, and remembers what they said."""

    def __init__(self) -> None:
        self._pool = FairPool(2, "grammar")  # two, so that one slow grammar doesn't hold up its key's others
        self._idle: list[Child] = []
        self._known: OrderedDict[bytes, tuple[bool, str]] = OrderedDict()  # least recently used first
        self._size = 0
        self._lock = threading.Lock()

    async def ask(self, kind: str, source: Any, param: str, limit: int = MAX_SOURCE) -> str:
        try:
            question = orjson.dumps([kind, source])
        except orjson.JSONEncodeError:
            raise ApiError(f"`{param}` is nested too deeply. Flatten it.", param) from None
        if len(question) > limit:
            raise ApiError(f"`{param}` is larger than the limit of {limit >> 20} MiB. Shorten it.", param)
        key = hashlib.sha256(question).digest()
        if (verdict := self._recall(key)) is None:
            verdict = await self._pool.run(self._check, key, question)
        good, text = verdict
        if not good:
            raise ApiError(f"`{param}` can't be enforced: {text}", param)
        return text

    def close(self) -> None:
        while child := self._take_idle():
            child.stop()

    def _check(self, key: bytes, question: bytes) -> tuple[bool, str]:
        if verdict := self._recall(key):  # it was asked twice at once
            return verdict
        for is_retry in (False, True):  # anything may have killed a checker, so one death is not the grammar's fault
            try:
                report = self._ask_child(question)
                return self._remember(key, report["good"], report["text"])
            except ChildExited as exited:
                at_a_limit = exited.code in _AT_A_LIMIT or exited.code > 255  # the latter is a crash on Windows
                if exited.code == _OUT_OF_TIME or (is_retry and at_a_limit):
                    return self._remember(key, False, _TOO_HARD)
            except _NotStarted:
                pass
        message = "The process that checks grammars was killed, or could not start. Try again, or see the server's log."
        raise ApiError(message, status=503, code="grammar_checker_lost", retry_after=1)

    def _ask_child(self, question: bytes) -> dict[str, Any]:
        idle = self._take_idle()
        child = idle or Child("gateway.text.grammar.checker")
        watchdog = threading.Timer(FROZEN_SECONDS, child.process.kill)
        watchdog.start()
        try:
            if idle is None:
                _await_start(child)
            report = child.ask(question)
        except BaseException:
            child.stop()
            raise
        finally:
            watchdog.cancel()
        self._idle.append(child)
        return report

    def _take_idle(self) -> Child | None:
        with self._lock:
            while self._idle:
                if (child := self._idle.pop()).process.poll() is None:
                    return child
                child.stop()
        return None

    def _recall(self, key: bytes) -> tuple[bool, str] | None:
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
            return self._known.get(key)

    def _remember(self, key: bytes, good: bool, text: str) -> tuple[bool, str]:
        with self._lock:
            if key not in self._known:
                self._known[key] = good, text
                self._size += ENTRY_BYTES + len(text)
            while self._size > CACHE_BYTES:
                self._size -= ENTRY_BYTES + len(self._known.popitem(last=False)[1][1])
        return good, text


class _NotStarted(Exception):
    """A checker ended before it was asked anything."""


def _await_start(child: Child) -> None:
    try:
        child.receive()
    except ChildExited:
        raise _NotStarted from None


_CHECKER = _Checker()
atexit.register(_CHECKER.close)
