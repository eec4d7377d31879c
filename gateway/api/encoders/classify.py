"""POST /classify: labels for whole texts, or from a tagger the entities within them."""

import asyncio
import math
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from gateway.api.encoders.inputs import MAX_INPUTS, EncoderOptions, Inputs
from gateway.api.encoders.outputs import ListReply, sigmoid
from gateway.api.http import Call
from gateway.api.replies import Json
from gateway.errors import ApiError
from gateway.inference import floats
from gateway.text.encoder_tokens import Tokens
from gateway.text.entities import Entity, Tag, find_entities, windows
from workers.protocol.messages import EncoderInfo, Frame


class ClassifyRequest(EncoderOptions):
    input: list[str] = Field(min_length=1, max_length=MAX_INPUTS)
    aggregation_strategy: Literal["first", "simple"] | None = None  # as in transformers' pipeline

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_batch(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


async def classify(call: Call) -> Response:
    body = call.parse(ClassifyRequest)
    model = await call.admit(body.model, ["classify", "tag"])
    inputs = Inputs(call, model, body, "input")
    if model.handshake.task == "tag":
        data = await _tag(inputs, body)
    elif body.aggregation_strategy:
        raise ApiError("This model labels whole texts. Leave out `aggregation_strategy`.", "aggregation_strategy")
    else:
        await inputs.add_texts(body.input)
        outputs = await inputs.run()
        data = ({"index": index, **_labels(inputs.info, output)} for index, output in enumerate(outputs))
    head = {"id": f"classify-{call.id}", "object": "list", "model": model.name, "usage": inputs.usage}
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


async def _tag(inputs: Inputs, body: ClassifyRequest) -> Iterator[Json]:
    info = inputs.info
    texts: list[tuple[Tokens, list[range]]] = []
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

    return ({"index": index, "entities": entities} for index, entities in enumerate(await asyncio.to_thread(gather)))


def _tags(info: EncoderInfo, output: bytes, count: int) -> list[Tag]:
    """Those of the window's own tokens, without the special ones around them."""
    numbers = floats(output)[2 * info.frame.ids.index(Frame.FIRST) :][: 2 * count]
    return [(info.labels[int(label)], score) for label, score in zip(numbers[::2], numbers[1::2], strict=True)]
