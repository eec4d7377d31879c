"""An encoder request's inputs: their limits, their truncation, and their way to the model."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from pydantic import Field

from gateway.api.http import Body, Call
from gateway.errors import ApiError, context_exceeded
from gateway.fleet import attempts
from gateway.fleet.fleet import Model
from gateway.inference import Row, infer
from gateway.text.encoder_tokens import Tokens, compact, encode_locally, share, tokenize
from workers.protocol.messages import EncodeRequest, Frame

# For one request. They bound the gateway's memory.
MAX_INPUTS = 2048
MAX_TOKENS = 2**20
MAX_TAGGED_TOKENS = 2**17  # each may become an entity
MAX_NUMBERS = 2**22  # inputs times dimensions, or times labels


class EncoderOptions(Body):
    model: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # vLLM's: truncate to this many, or with -1 to the limit
    user: Any = None  # accepted, with no effect


class Inputs:
    """One request's inputs, gathered and checked before any is run. `param` is the field that holds them."""

    def __init__(self, call: Call, model: Model, options: EncoderOptions, param: str) -> None:
        assert model.handshake.encoder is not None
        self.model = model
        self.info = model.handshake.encoder
        self.rows: list[Row] = []
        self.truncate = options.truncate or options.truncate_prompt_tokens is not None
        self.limit = model.max_context
        self._call = call
        self._param = param
        self._tokens = 0
        self._tags = model.handshake.task == "tag"
        if (asked := options.truncate_prompt_tokens) is not None and asked != -1:
            if not len(self.info.frame.ids) <= asked <= self.limit:
                message = f"`truncate_prompt_tokens` must be -1, or from {len(self.info.frame.ids)} to {self.limit}."
                raise ApiError(message, "truncate_prompt_tokens")
            self.limit = asked

    @property
    def usage(self) -> dict[str, int]:
        return {"prompt_tokens": self._tokens, "total_tokens": self._tokens}

    def tokenize(self, texts: list[str], prompt: str = "") -> AsyncIterator[Tokens]:
        local = self.model.tokenizer.local
        encode = self._encode if local is None else partial(encode_locally, local.backend_tokenizer, self._tags)
        enough = MAX_TAGGED_TOKENS if self._tags and not self.truncate else self.limit
        return tokenize(encode, [prompt + text for text in texts], enough)

    async def add_texts(self, texts: list[str]) -> None:
        async for tokens in self.tokenize(texts, self.info.prompt):
            self.add(len(self.rows), tokens.ids, whole=tokens.whole)

    def add(
        self,
        index: int,
        first: Sequence[int],
        second: Sequence[int] = (),
        *,
        whole: bool = True,
        frame: Frame | None = None,
    ) -> None:
        """Add a text or a pair. `whole` is False if these are only its first tokens."""
        row = Row(f"{self._param}[{index}]", frame or self.info.frame, first, second)
        if len(row) > self.limit:
            if not self.truncate:
                size = f"{'' if whole else 'at least '}{len(row)} tokens{' with the query' if second else ''}"
                detail = f"`{row.name}` has {size}. Shorten it, or set `truncate` to true."
                raise context_exceeded(self.limit, detail, self._param)
            one, other = share(len(first), len(second), self.limit - row.frame.size)
            row = Row(row.name, row.frame, first[:one], second[:other])
        if not len(row):
            raise ApiError(f"`{row.name}` has no tokens. Send at least one.", self._param)
        self._tokens += len(row)
        if self._tokens > (most := MAX_TAGGED_TOKENS if self._tags else MAX_TOKENS):
            message = f"A request to this model may have at most {most} tokens in all. Split it."
            raise ApiError(message, self._param, code="max_tokens_per_request")
        self.rows.append(row)

    async def run(self, dimensions: int | None = None) -> list[bytes]:
        width = dimensions or self.info.width
        if len(self.rows) * width > MAX_NUMBERS:
            message = f"With {width} numbers for each input, a request may have {MAX_NUMBERS // width}. Split it."
            raise ApiError(message, self._param)
        return await infer(self._call.services, self._call.caller, self.model, self.rows, dimensions)

    async def _encode(self, texts: list[str]) -> list[Tokens]:
        """For a tokenizer that only the worker can run."""
        ask = partial(attempts.call, self._call.services.fleet, self.model.handshake.fingerprint, None, "/encode")
        return [Tokens(compact(await ask(EncodeRequest(text=text)))) for text in texts]
