"""Checked grammars, in llguidance's Lark. Whatever can't be enforced is refused here, before the 200."""

import asyncio
import hashlib
import re
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import orjson

from gateway.errors import ApiError
from gateway.text.decoding import Vocabulary
from workers.protocol.grammar import DROPS_SPACE

MAX_SOURCE = 1 << 20  # bytes of one schema, regex, list of choices or grammar
MAX_COMPOSED = 4 << 20  # and of all that one request has
CACHE_BYTES = 32 << 20
ENTRY_BYTES = 256  # what a cache entry takes besides its text


@dataclass(frozen=True)
class Rule:
    expression: str  # can stand on a rule's right-hand side, and needs no other definition
    prefix: str = ""  # text with which every match begins, up to a few dozen bytes; not worked out for JSON


async def json_rule(schema: dict[str, Any], param: str) -> Rule:
    """JSON on one line, with at most one space after each comma and colon."""
    return Rule(await _CHECKER.ask("json", schema, param))


async def regex_rule(regex: str, param: str) -> Rule:
    return await _text_rule("regex", regex, param)


async def choice_rule(choices: list[str], param: str) -> Rule:
    return await _text_rule("choice", choices, param)


async def grammar_rule(grammar: str, param: str) -> Rule:
    """From a client's grammar, in GBNF or Lark."""
    return await _text_rule("grammar", grammar, param)


async def _text_rule(kind: str, source: Any, param: str) -> Rule:
    expression = await _CHECKER.ask(kind, source, param)
    return Rule(expression, await _CHECKER.ask("prefix", expression, param, MAX_COMPOSED))


async def compose(
    lark: str, rules: dict[str, Rule], vocabulary: Vocabulary, param: str, *, continues_text: bool = False
) -> str:
    """The text for `GenerateRequest.grammar`. `lark` has a `start` rule, and refers to `rules` by their names.

    It may name a special token as `<[id]>`. It needn't name the stop token, which may come wherever `start` can end.
    `continues_text` is as for the answer's `Decoder`.
    """
    if any(int(index) >= len(vocabulary.pieces) for index in re.findall(r"(?<!\S)<\[(\d+)\]>(?!\S)", lark)):
        raise ApiError(f"`{param}` needs a token that this model's vocabulary lacks.", param)
    grammar = "\n".join([lark, *(f"{name}: {rule.expression}" for name, rule in rules.items())])
    await _CHECKER.ask("whole", grammar, param, MAX_COMPOSED)
    return DROPS_SPACE + grammar if vocabulary.strips_space and not continues_text else grammar


class _Checker:
    """Asks `gateway.text.grammar.checker` processes, which start when first needed, and remembers what they said."""

    def __init__(self) -> None:
        self._lanes = ThreadPoolExecutor(2, "grammar")  # two, so that one slow grammar doesn't hold up the rest
        self._lane = threading.local()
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
            verdict = await asyncio.wrap_future(self._lanes.submit(self._check, key, question))
        good, text = verdict
        if not good:
            raise ApiError(f"`{param}` can't be enforced: {text}", param)
        return text

    def _check(self, key: bytes, question: bytes) -> tuple[bool, str]:
        if verdict := self._recall(key):  # it was asked twice at once
            return verdict
        process: subprocess.Popen[bytes] | None = getattr(self._lane, "process", None)
        if process is None or process.poll() is not None:
            command = [sys.executable, "-P", "-c", _START, *sys.path]
            process = self._lane.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            if process.stdout is None or not process.stdout.readline():
                raise RuntimeError("The process that checks grammars did not start.")
        assert process.stdin and process.stdout
        process.stdin.write(question + b"\n")
        process.stdin.flush()
        if line := process.stdout.readline():
            good, text = orjson.loads(line)
        else:
            process.communicate()
            good, text = False, "compiling it passed the limit on time, memory or depth of references. Simplify it."
        self._remember(key, good, text)
        return good, text

    def _recall(self, key: bytes) -> tuple[bool, str] | None:
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
            return self._known.get(key)

    def _remember(self, key: bytes, good: bool, text: str) -> None:
        with self._lock:
            if key not in self._known:
                self._known[key] = good, text
                self._size += ENTRY_BYTES + len(text)
            while self._size > CACHE_BYTES:
                self._size -= ENTRY_BYTES + len(self._known.popitem(last=False)[1][1])


# With this process's import path, which a program that embeds the gateway may have changed.
_START = "import sys; sys.path[:] = sys.argv[1:]; from gateway.text.grammar.checker import main; main()"
_CHECKER = _Checker()
