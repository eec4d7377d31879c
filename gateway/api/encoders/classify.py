"""POST /classify: labels for whole texts, or from a tagger the entities within them."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import orjson
from pydantic import Field, field_validator
from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.encoders.common import MAX_INPUTS, EncoderOptions, ListReply, sigmoid
from gateway.api.replies import Json
from gateway.errors import ApiError
from gateway.requests.encode import EncoderBatch, floats
from gateway.requests.services import Services
from gateway.text.encoder_tokens import TokenizedText
from gateway.text.entities import MAX_TEXT_OVERLAP, Entity, Tag, find_entities, join_spans, windows
from workers.common.fair_pool import in_thread
from workers.protocol.messages import EncoderInfo, Frame


class ClassifyRequest(EncoderOptions):
    input: list[str] = Field(min_length=1, max_length=MAX_INPUTS)
    aggregation_strategy: Literal["first", "simple"] | None = None  # as in transformers' pipeline

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_batch(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


async def classify(services: Services, caller: Caller, body: ClassifyRequest) -> Response:
    model = await services.admission.admit(caller, body.model, ["classify", "tag"])
    inputs = body.batch(services, caller, model, "input")
    if model.handshake.reads_text:
        data = await _tag_text(inputs, body)
    elif model.handshake.task == "tag":
        data = await _tag(inputs, body)
    elif body.aggregation_strategy:
        raise ApiError("This model labels whole texts. Leave out `aggregation_strategy`.", "aggregation_strategy")
    else:
        await inputs.add_texts(body.input)
        outputs = await inputs.run()
        data = ({"index": index, **_labels(inputs.info, output)} for index, output in enumerate(outputs))
    head = {"id": f"classify-{caller.id}", "object": "list", "model": model.name, "usage": inputs.usage}
    return ListReply(head, data)


def _labels(info: EncoderInfo, output: bytes) -> Json:
    scores = list(logits := floats(output))
    if info.activation == "sigmoid":
        scores = [sigmoid(logit) for logit in logits]
    elif info.activation == "softmax":
        top = max(logits)
        total = sum(math.exp(logit - top) for logit in logits)
        scores = [math.exp(logit - top) / total for logit in logits]
    ranked = sorted(zip(info.labels, scores, strict=True), key=lambda pair: -pair[1])
    labels = [{"label": label, "score": score} for label, score in ranked]
    return {"labels": labels, "label": ranked[0][0], "probs": scores, "num_classes": len(scores)}  # the last are vLLM's


async def _tag(inputs: EncoderBatch, body: ClassifyRequest) -> Iterator[Json]:
    info = inputs.info
    texts: list[tuple[TokenizedText, list[range]]] = []
    async for tokens in inputs.tokenize(body.input):
        if body.aggregation_strategy == "simple":  # each token stands as a word, unless it shares a character
            tokens.continues = bytearray(
                start < end for start, end in zip(tokens.starts, [0, *tokens.ends], strict=False)
            )
        own = windows(len(tokens.ids), inputs.limit - info.frame.size)[: 1 if inputs.truncate else None]
        for window in own:
            inputs.add(len(texts), tokens.ids[window.start : window.stop])
        texts.append((tokens, own))
    outputs = iter(await inputs.run())

    def gather() -> list[list[Entity]]:
        return [
            find_entities(text, tokens, ((window, _tags(info, next(outputs), len(window))) for window in own))
            for text, (tokens, own) in zip(body.input, texts, strict=True)
        ]

    return ({"index": index, "entities": entities} for index, entities in enumerate(await in_thread(gather)))


async def _tag_text(inputs: EncoderBatch, body: ClassifyRequest) -> Iterator[Json]:
    """For a spaCy pipeline, which makes its own tokens and entities."""
    if body.aggregation_strategy:
        raise ApiError("spaCy finds whole entities itself. Leave out `aggregation_strategy`.", "aggregation_strategy")
    parts = [
        windows(len(text), inputs.limit, MAX_TEXT_OVERLAP)[: 1 if inputs.truncate else None] for text in body.input
    ]
    for index, (text, own) in enumerate(zip(body.input, parts, strict=True)):
        for window in own:
            inputs.add_window(index, text[window.start : window.stop])
    outputs = iter(await inputs.run())

    def gather() -> list[list[Entity]]:
        return [
            join_spans(text, own, (orjson.loads(next(outputs)) for _ in own))
            for text, own in zip(body.input, parts, strict=True)
        ]

    return ({"index": index, "entities": entities} for index, entities in enumerate(await in_thread(gather)))


def _tags(info: EncoderInfo, output: bytes, count: int) -> list[Tag]:
    """Those of the window's own tokens, without the special ones around them."""
    numbers = floats(output)[2 * info.frame.ids.index(Frame.FIRST) :][: 2 * count]
    return [(info.labels[int(label)], score) for label, score in zip(numbers[::2], numbers[1::2], strict=True)]
