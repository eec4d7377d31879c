"""POST /v1/completions"""

import asyncio
from functools import partial
from typing import Any

from pydantic import Field, field_validator
from starlette.responses import Response

from gateway.api.http import Call
from gateway.api.options import MAX_ANSWERS, Options, prepare
from gateway.api.replies import Json, envelope, plain_reply, streamed_reply
from gateway.api.structured import answer_rule
from gateway.errors import ApiError
from gateway.fleet.fleet import Model
from gateway.text.answer import Delta, Echo, Token
from gateway.text.decoding import Vocabulary
from gateway.text.grammar.rules import compose

DEFAULT_MAX_TOKENS = 16  # as at OpenAI


class CompletionRequest(Options):
    prompt: list[str | list[int]] = Field(min_length=1, max_length=MAX_ANSWERS)
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: int | None = None
    suffix: str = ""

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[int] | list[str | list[int]])
    @classmethod
    def _as_batch(cls, value: Any) -> Any:
        def is_prompt(item: Any) -> bool:
            return isinstance(item, str) or (isinstance(item, list) and all(type(each) is int for each in item))

        batch = [value] if is_prompt(value) else value
        if not isinstance(batch, list) or not all(map(is_prompt, batch)):
            raise ValueError("it must be a string, a list of token ids, or a list of either")
        return batch


async def completions(call: Call) -> Response:
    body = call.parse(CompletionRequest)
    if body.suffix:
        raise ApiError("`suffix` is not supported. Write the model's own infill format in `prompt`.", "suffix")
    if body.best_of not in (None, body.n):
        raise ApiError("`best_of` is not supported. Use `n` with `logprobs`, and choose yourself.", "best_of")
    model = await call.admit(body.model, ["generate"])
    if body.echo and body.logprobs is not None and not model.handshake.continues_prompt:
        raise ApiError("An encoder-decoder gives its prompt no logprobs. Leave out `echo` or `logprobs`.", "echo")
    prompts = await _encode(model, body.prompt, body.add_special_tokens)
    generation = prepare(
        call,
        model,
        body,
        prompts,
        param="prompt",
        logprobs=body.logprobs,
        default_max_tokens=DEFAULT_MAX_TOKENS,
        continues_text=model.handshake.continues_prompt,
        echoes=await asyncio.to_thread(_echoes, model, body.prompt, prompts) if body.echo else None,
        grammar=await _grammar(body, model, prompts),
    )

    def choice(delta: Delta) -> Json:
        logprobs = None if body.logprobs is None else _logprobs(delta.tokens, model.tokenizer.vocabulary)
        return {"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish}

    head = envelope("text_completion", f"cmpl-{call.id}", generation)
    if body.stream:
        return streamed_reply(call, generation, head, body.stream_options, choice)
    return await plain_reply(generation, head, choice)


async def _encode(model: Model, prompts: list[str | list[int]], add_special: bool) -> list[list[int]]:
    encode, encoded = partial(model.tokenizer.encode_text, max_context=model.max_context, add_special=add_special), []
    for prompt in prompts:
        encoded.append(prompt if isinstance(prompt, list) else await encode(prompt))
        if len(encoded[-1]) > model.max_context:
            break  # it will be refused, so the rest needn't be read
    return encoded


def _echoes(model: Model, sent: list[str | list[int]], prompts: list[list[int]]) -> list[Echo]:
    # A prompt past the context will be refused, so its end needn't be read.
    return [Echo.of(model.tokenizer, each, ids[: model.max_context]) for each, ids in zip(sent, prompts, strict=False)]


async def _grammar(body: CompletionRequest, model: Model, prompts: list[list[int]]) -> str | None:
    if (rule := await answer_rule(body)) is None:
        return None
    vocabulary = model.tokenizer.vocabulary
    follows = {model.handshake.continues_prompt and not vocabulary.special.issuperset(prompt) for prompt in prompts}
    if vocabulary.strips_space and len(follows) > 1:  # some answers would lose their first space, and some keep it
        raise ApiError("With structured output, send prompts that have no text in a request of their own.", "prompt")
    return await compose("start: answer", {"answer": rule}, vocabulary, "response_format", continues_text=all(follows))


def _logprobs(tokens: list[Token], vocabulary: Vocabulary) -> Json:
    def name(token: int) -> str:
        piece = vocabulary.pieces[token]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def alternatives(token: Token) -> Json | None:
        if token.logprob is None:
            return None
        named: Json = {}
        for other, logprob in [*token.logprob[1], (token.id, token.logprob[0])]:
            named.setdefault(name(other), logprob)  # two ids can read the same; the likelier one stays
        return named

    return {
        "tokens": [name(token.id) for token in tokens],
        "token_logprobs": [token.logprob and token.logprob[0] for token in tokens],
        "top_logprobs": [alternatives(token) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }
