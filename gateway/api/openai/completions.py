"""POST /v1/completions"""

from typing import Any

from pydantic import Field, field_validator
from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.openai.options import GenerationOptions
from gateway.api.replies import ChoicesReply, Json
from gateway.errors import ApiError
from gateway.requests.generate import Generation
from gateway.requests.params import MAX_ANSWERS, TextPrompts
from gateway.requests.prepare import prepare_completion
from gateway.requests.services import Services
from gateway.text.answer import Delta, Token
from gateway.text.vocabulary import Vocabulary


class CompletionRequest(GenerationOptions):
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


async def completions(services: Services, caller: Caller, body: CompletionRequest) -> Response:
    if body.best_of not in (None, body.n):
        raise ApiError("`best_of` is not supported. Use `n` with `logprobs`, and choose yourself.", "best_of")
    texts = TextPrompts(
        model=body.model,
        prompts=body.prompt,
        add_special_tokens=body.add_special_tokens,
        echo=body.echo,
        suffix=body.suffix,
    )
    generation = await prepare_completion(services, caller, texts, body.params(body.logprobs))
    return await CompletionReply(generation, body).respond(body.stream)


class CompletionReply(ChoicesReply):
    def __init__(self, generation: Generation, body: CompletionRequest) -> None:
        usage = body.stream_options
        super().__init__(generation, "text_completion", "cmpl", usage.include_usage, usage.continuous_usage_stats)
        self._logprobs = body.logprobs is not None

    def whole(self, answer: Delta) -> Json:
        return self.part(answer)

    def part(self, delta: Delta) -> Json:
        logprobs = _logprobs(delta.tokens, self.generation.model.tokenizer.vocabulary) if self._logprobs else None
        return {"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish}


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
