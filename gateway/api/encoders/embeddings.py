"""POST /v1/embeddings"""

import base64
from typing import Any, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.encoders.common import MAX_INPUTS, EncoderOptions, ListReply
from gateway.errors import ApiError
from gateway.requests.encode import EncoderBatch, floats
from gateway.requests.services import Services
from gateway.requests.token_ids import check_ids
from workers.protocol.messages import Frame

MAX_IDS = 300_000  # in one request, before truncation: each takes 40 bytes for as long as the request lasts
AS_GIVEN = Frame(ids=[Frame.FIRST])  # token ids come with their own special tokens


class EmbeddingRequest(EncoderOptions):
    input: list[Any] = Field(min_length=1, max_length=MAX_INPUTS)  # all strings, or all lists of ids
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)

    @field_validator("input", mode="before", json_schema_input_type=str | list[str] | list[int] | list[list[int]])
    @classmethod
    def _as_batch(cls, value: Any) -> Any:
        def is_ids(item: Any) -> bool:
            return isinstance(item, list) and set(map(type, item)) <= {int}

        batch = [value] if isinstance(value, str) or (value and is_ids(value)) else value
        if not isinstance(batch, list) or not (set(map(type, batch)) <= {str} or all(map(is_ids, batch))):
            raise ValueError("it must be a string, a list of strings, a list of token ids, or a list of such lists")
        return batch


async def embeddings(services: Services, caller: Caller, body: EmbeddingRequest) -> Response:
    if isinstance(body.input[0], list) and sum(map(len, body.input)) > MAX_IDS:
        message = f"`input` has more than {MAX_IDS} token ids. Split the request."
        raise ApiError(message, "input", code="max_tokens_per_request")
    model = await services.admission.admit(caller, body.model, ["embed"])
    inputs = body.batch(services, caller, model, "input")
    if body.dimensions and body.dimensions > inputs.info.width:
        raise ApiError(f"`dimensions` may be at most {inputs.info.width} for this model.", "dimensions")
    if not all(body.input):
        raise ApiError(f"`input[{list(map(bool, body.input)).index(False)}]` is empty. Leave it out.", "input")
    if isinstance(body.input[0], str):
        await inputs.add_texts(body.input)
    else:
        _add_ids(inputs, body.input)
    outputs = await inputs.run(body.dimensions)

    def item(index: int, output: bytes) -> dict[str, Any]:
        vector = base64.b64encode(output).decode() if body.encoding_format == "base64" else floats(output)
        return {"object": "embedding", "index": index, "embedding": vector}

    head = {"object": "list", "model": model.name, "usage": inputs.usage}
    return ListReply(head, (item(*each) for each in enumerate(outputs)))


def _add_ids(inputs: EncoderBatch, batch: list[list[int]]) -> None:
    frame = inputs.info.frame.ids
    closing = frame[frame.index(Frame.FIRST) + 1 :]
    keeps_closing = Frame(ids=[Frame.FIRST, *closing])  # truncation must spare a [SEP], or the EOS that is pooled
    for index, ids in enumerate(batch):
        check_ids(inputs.model, ids, "input", f"input[{index}]")  # even those that truncation would drop
        if closing and ids[-len(closing) :] == closing:
            del ids[-len(closing) :]
            inputs.add(index, ids, frame=keeps_closing)
        else:
            inputs.add(index, ids, frame=AS_GIVEN)
