"""A request in no dialect: what `gateway.api` translates a body into."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gateway.text.grammar.rules import Rule, input_rule, notated_rule
from gateway.text.turns.arguments import arguments_rule
from workers.protocol.messages import ImageTokens

Json = dict[str, Any]

MAX_ANSWERS = 2048  # prompts times `n`


class OutputConstraint(NamedTuple):
    """What a whole answer must match."""

    param: str  # the field that asked for it
    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A function that the model is offered."""

    name: str
    description: str
    parameters: Json
    strict: bool
    custom: bool = False  # its input is free text, which the model writes as the one argument
    grammar: tuple[str, str] | None = None  # the syntax and definition that such an input must match

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    async def rule(self, at: int, notation: list[Any] | None = None) -> Rule:
        if self.grammar:
            param = f"tools[{at}].custom.format"
            return await (notated_rule(notation, self.grammar, param) if notation else input_rule(*self.grammar, param))
        param = f"tools[{at}].function.parameters"
        return await arguments_rule(self.name, self.parameters, self.strict, notation, param)


class ChatImage(NamedTuple):
    """An image that a worker has been able to decode."""

    data: str  # base64
    digest: str
    tokens: ImageTokens


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatPrompt:
    """A conversation for the model's template."""

    model: str | None
    messages: list[Json]  # in the form that templates take
    continues: bool  # the answer goes on from the last message, which is the assistant's
    tools: list[ToolSpec]
    tool_mode: str  # auto, none, required or function
    allowed_tools: list[int]  # the places in `tools` of those that may be called
    parallel_calls: bool
    answer_schema: Json | None
    thinking_budget: int | None
    template_kwargs: Json
    inline_tools: frozenset[str] = frozenset()  # those that a message defines, so that the template needn't list them
    drops_oldest: bool = False  # a history that is too long loses its oldest messages
    images: Sequence[ChatImage] = ()  # by the numbers in the messages' marks, once `with_images` has found them


@dataclass(frozen=True, kw_only=True, slots=True)
class TextPrompts:
    """Texts or token ids to continue."""

    model: str | None
    prompts: list[str | list[int]]
    add_special_tokens: bool
    echo: bool
    suffix: str = ""  # the text that is to follow each answer


@dataclass(frozen=True, kw_only=True, slots=True)
class GenerationParams:
    """How to answer each prompt."""

    n: int
    max_tokens: int | None
    max_tokens_param: str  # the field that sets it
    min_tokens: int
    stop: list[str]
    stop_token_ids: list[int]
    ignore_eos: bool
    sampling: Json  # only the values that were given, since the rest are the model's
    logit_bias: dict[int, float]
    seed: int | None
    logprobs: int | None  # how many alternatives to give; None for no logprobs at all
    constraint: OutputConstraint | None
    cache_key: str | None
    cache_salt: str
