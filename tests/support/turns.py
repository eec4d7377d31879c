"""A family's template, grammar and parser side by side, with no server."""

import json
import random
from dataclasses import astuple
from functools import cache

import numpy as np

from gateway.text.answer import Delta, Detokenizer
from gateway.text.grammar.checker import KINDS
from gateway.text.grammar.notation import ValueTypes
from gateway.text.tokenizer import Tokenizer
from gateway.text.turns.history import fit
from gateway.text.turns.layout import AnswerLayout, lark, thinking_after
from gateway.text.turns.parsed_answer import ParsedAnswer
from tests.support.families import family_tokenizer
from workers.checkpoint.tokenizer import describe
from workers.common.grammar import DROPS_SPACE
from workers.common.settings import ModelSettings
from workers.model.sampling.grammar import Grammars, allows
from workers.protocol.messages import GenerateRequest

USER = {"role": "user", "content": "Hi"}
SMALL = {"type": "string", "maxLength": 4}
SCHEMAS = {
    "get": {"type": "object", "properties": {"a": SMALL}, "required": ["a"], "additionalProperties": False},
    "get_all": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": n, "description": "", "parameters": s}} for n, s in SCHEMAS.items()]
FORMAT = {"type": "object", "properties": {"name": SMALL}, "required": ["name"], "additionalProperties": False}


class Family:
    def __init__(self, tokenizer):
        info = describe(tokenizer, ModelSettings())
        served = Tokenizer(info, len(tokenizer), None)
        self.tokenizer, self.vocabulary, self.style = served.local, served.vocabulary, served.style
        self.stop_ids = [self.tokenizer.eos_token_id, *self.style.stop_ids]
        self.grammars = Grammars(info, len(self.tokenizer), self.stop_ids)
        self.prompt = self.encode(self.render([USER], add_generation_prompt=True))
        self.thinking = thinking_after(self.prompt, self.style, self.vocabulary)

    def render(self, messages, **options):
        messages, arguments = fit(self.style, messages, TOOLS)
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, enable_thinking=True, **arguments, **options
        )

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def written(self, reasoning, text, calls):
        """The ids of this turn, as the model's template writes it."""
        turn = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
        if calls:
            functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
            turn["tool_calls"] = [{"id": "call_1", "type": "function", "function": each} for each in functions]
        prompt, whole = self.render([USER], add_generation_prompt=True), self.render([USER, turn])
        assert whole.startswith(prompt)
        if self.style.calls.name.startswith("glm"):  # the next message's role is what ends a turn
            whole += "<|observation|>" if calls else "<|user|>"
        space = " " * self.vocabulary.strips_space  # encoding puts it back
        ids = self.encode(whole.removeprefix(prompt).removeprefix(space).removesuffix("\n").removesuffix("assistant:"))
        assert ids[-1] in self.stop_ids
        return ids

    def rule(self, source):
        """The expression and types for a schema, or for a custom tool's syntax and definition."""
        return _rule(json.dumps([self.style.notation, source]))

    def layout(self, schemas=SCHEMAS, **fields):
        types = {name: self.rule(schema)[1] for name, schema in schemas.items()}
        return AnswerLayout(self.style, self.thinking, **{"tools": tuple(schemas), "types": types} | fields)

    def constraint(self, layout, schemas=SCHEMAS):
        rules = [f"tool_{at}: {self.rule(schemas[name])[0]}" for at, name in enumerate(layout.tools)]
        grammar = "\n".join([lark(layout), *rules, f"format: {_rule(json.dumps([None, FORMAT]))[0]}"])
        grammar = DROPS_SPACE * self.vocabulary.strips_space + grammar
        request = GenerateRequest(prompt=[0], max_tokens=9999, stop_ids=self.stop_ids, grammar=grammar)
        return self.grammars.constrain(request)

    def permits(self, layout, ids, schemas=SCHEMAS):
        constraint = self.constraint(layout, schemas)
        return all(allows(constraint.masks([0, *ids[:at]], [])[0], token) for at, token in enumerate(ids))

    def parse(self, layout, ids, sizes=(10**6,), stops=()):
        """The reasoning, text, calls, finish reason and reasoning tokens, from events of these sizes in turn."""
        request = GenerateRequest(prompt=[0], max_tokens=len(ids), stop_ids=self.stop_ids)
        answer, whole = ParsedAnswer(0, request, Detokenizer(self.vocabulary), list(stops), layout), Delta(0)
        at, turn, opened = 0, 0, []
        while not answer.finish:
            event = {"ids": ids[at : (at := at + sizes[turn % len(sizes)])]}
            if at >= len(ids):
                event["finish"] = "stop" if ids and ids[-1] in self.stop_ids else "length"
            delta, turn = answer.take(event), turn + 1
            opened += [call.index for call in delta.calls if call.id or call.name]
            whole.extend(delta)
        assert opened == [call.index for call in whole.calls] == list(range(len(opened)))
        calls = [(call.name, call.arguments) for call in whole.calls]
        return whole.reasoning, whole.text, calls, whole.finish, answer.reasoning_tokens


@cache
def family(name):
    return Family(family_tokenizer(name))


@cache
def _rule(question):
    notation, source = json.loads(question)
    if notation is None:
        return KINDS["json" if isinstance(source, dict) else "input"](source), None
    expression, *types = json.loads(KINDS["notated"]([notation, source]))
    return expression, ValueTypes(*types)


def wander(model, layout, seed, schemas=SCHEMAS, liked=()):
    """An answer of tokens that the grammar allows, by a model that is fond of markers."""
    chance, constraint, ids = random.Random(seed), model.constraint(layout, schemas), []
    form, thought = model.style.calls, model.style.thought
    markers = [*form.openers, *form.late_openers, *form.to_next, *([thought.open, thought.close] if thought else [])]
    markers += [*filter(None, astuple(form.notation)), *form.after, *liked] if form.notation else []
    spelt = {ord(mark): model.tokenizer.decode(index) for index, mark in model.style.marks.items()}
    wishes = [model.encode(marker.translate(spelt)) for marker in (*markers, "\n", '"}', 'get"')] + [model.stop_ids[:1]]
    wish = []
    while len(ids) < 400 and not (ids and ids[-1] in model.stop_ids):
        mask = constraint.masks([0, *ids], [])[0]
        wish = wish or list(chance.choice(wishes))
        if not allows(mask, token := wish.pop(0)):
            token, wish = int(chance.choice(np.flatnonzero(np.unpackbits(mask, bitorder="little")))), []
        ids.append(token)
    return ids
