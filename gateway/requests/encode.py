"""An encoder request's life: its inputs are checked, go to workers in slices, and move if a worker is lost."""

import asyncio
import base64
import struct
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from gateway.access.keys import Caller
from gateway.errors import ApiError, context_exceeded, first_error
from gateway.fleet.failover import call
from gateway.fleet.fleet import ServedModel
from gateway.requests.services import Services
from gateway.requests.token_ids import check_ids
from gateway.text.encoder_tokens import TokenizedText, compact, encode_locally, share, tokenize
from workers.protocol.messages import EncodeRequest, Frame, InferReply, InferRequest, Input

# For one request. They bound the gateway's memory.
MAX_TOKENS = 2**20
MAX_TAGGED_TOKENS = 2**17  # each may become an entity
MAX_NUMBERS = 2**22  # inputs times dimensions, or times labels

SLICE_TOKENS = 16384
SLICE_INPUTS = 256
SLICES_PER_WORKER = 2  # one runs while the other travels


@dataclass(frozen=True, slots=True)
class EncoderRow:
    """One input of the model. It is framed only when its slice leaves, so documents share their query's tokens."""

    name: str  # where the request has it, like "input[3]"
    frame: Frame
    first: Sequence[int]
    second: Sequence[int] = ()
    text: str = ""  # in place of tokens, for a model that reads text

    def __len__(self) -> int:
        return self.frame.size + len(self.first) + len(self.second) + len(self.text)

    def framed(self) -> Input:
        return Input(text=self.text) if self.text else self.frame.fill(self.first, self.second)


class EncoderBatch:
    """One request's inputs, gathered and checked before any is run. `param` is the field that holds them."""

    def __init__(
        self,
        services: Services,
        caller: Caller,
        model: ServedModel,
        param: str,
        truncate: bool,
        truncate_to: int | None,
    ) -> None:
        assert model.handshake.encoder is not None
        self.model = model
        self.info = model.handshake.encoder
        self.rows: list[EncoderRow] = []
        self.truncate = truncate or truncate_to is not None
        self.limit = model.max_context
        self._services = services
        self._caller = caller
        self._param = param
        self._tokens = 0
        self._tags = model.handshake.task == "tag"
        if truncate_to is not None and truncate_to != -1:
            if not len(self.info.frame.ids) <= truncate_to <= self.limit:
                message = f"`truncate_prompt_tokens` must be -1, or from {len(self.info.frame.ids)} to {self.limit}."
                raise ApiError(message, "truncate_prompt_tokens")
            self.limit = truncate_to

    @property
    def usage(self) -> dict[str, int]:
        return {"prompt_tokens": self._tokens, "total_tokens": self._tokens}

    def tokenize(self, texts: list[str], prompt: str = "") -> AsyncIterator[TokenizedText]:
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
        row = EncoderRow(f"{self._param}[{index}]", frame or self.info.frame, first, second)
        if len(row) > self.limit:
            if not self.truncate:
                size = f"{'' if whole else 'at least '}{len(row)} tokens{' with the query' if second else ''}"
                detail = f"`{row.name}` has {size}. Shorten it, or set `truncate` to true."
                raise context_exceeded(self.limit, detail, self._param)
            one, other = share(len(first), len(second), self.limit - row.frame.size)
            row = EncoderRow(row.name, row.frame, first[:one], second[:other])
        if not len(row):
            raise ApiError(f"`{row.name}` has no tokens. Send at least one.", self._param)
        check_ids(self.model, row.first, self._param, row.name)
        check_ids(self.model, row.second, self._param, row.name)
        self._tokens += len(row)
        if self._tokens > (most := MAX_TAGGED_TOKENS if self._tags else MAX_TOKENS):
            message = f"A request to this model may have at most {most} tokens in all. Split it."
            raise ApiError(message, self._param, code="max_tokens_per_request")
        self.rows.append(row)

    def add_window(self, index: int, text: str) -> None:
        """Add a part of a text as it is. Its characters count as tokens, and only the body's size limits them."""
        self._tokens += len(text)
        self.rows.append(EncoderRow(f"{self._param}[{index}]", self.info.frame, (), text=text))

    async def run(self, dimensions: int | None = None) -> list[bytes]:
        width = dimensions or self.info.width
        if len(self.rows) * width > MAX_NUMBERS:
            message = f"With {width} numbers for each input, a request may have {MAX_NUMBERS // width}. Split it."
            raise ApiError(message, self._param)
        return await _infer(self._services, self._caller, self.model, self.rows, dimensions)

    async def _encode(self, texts: list[str]) -> list[TokenizedText]:
        """Tokenise on a worker, for a tokenizer that only it can run."""
        ask = partial(call, self._services.fleet, self.model.handshake.fingerprint, None, "/encode")
        return [TokenizedText(compact(await ask(EncodeRequest(text=text)))) for text in texts]


async def _infer(
    services: Services, caller: Caller, model: ServedModel, rows: list[EncoderRow], dimensions: int | None = None
) -> list[bytes]:
    """Each row's output, as `InferReply` describes it."""
    fleet, metrics, fingerprint = services.fleet, services.metrics, model.handshake.fingerprint
    caller.spend(prompt_tokens=sum(map(len, rows)))
    outputs = [b""] * len(rows)
    slices = _slices(rows)
    waits: list[float] = []

    async def work() -> None:
        for indexes in slices:
            inputs = [rows[index].framed() for index in indexes]
            key = caller.key
            request = InferRequest(
                inputs=inputs, dimensions=dimensions, tenant=key.name, weight=key.weight, fingerprint=fingerprint
            )
            reply = InferReply.model_validate(await call(fleet, fingerprint, model.name, "/infer", request))
            if reply.error is not None:
                name = rows[indexes[reply.failed]].name
                raise ApiError(f"`{name}` failed. {reply.error}", name, status=500, code="inference_failed")
            waits.append(reply.queue_seconds)
            for index, output in zip(indexes, reply.outputs, strict=True):
                outputs[index] = base64.b64decode(output)

    workers = await fleet.available(fingerprint, model.name)
    with first_error():
        async with asyncio.TaskGroup() as group:
            for _ in range(SLICES_PER_WORKER * len(workers)):
                group.create_task(work())
    metrics.queued.labels(model.name).observe(min(waits, default=0))
    metrics.end_to_end.labels(model.name).observe(time.monotonic() - caller.arrived)
    metrics.finished.labels(model.name, "stop").inc()
    return outputs


def floats(output: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(output) // 4}f", output)


def _slices(rows: list[EncoderRow]) -> Iterator[list[int]]:
    """Rows of like length travel together, so that they need little padding."""
    indexes: list[int] = []
    tokens = 0
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        if indexes and (tokens + len(rows[index]) > SLICE_TOKENS or len(indexes) == SLICE_INPUTS):
            yield indexes
            indexes, tokens = [], 0
        indexes.append(index)
        tokens += len(rows[index])
    if indexes:
        yield indexes
