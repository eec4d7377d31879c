"""POST /v1/rerank and /v2/rerank, in Cohere's form."""

from typing import Annotated, Any

from pydantic import Field, field_validator
from starlette.responses import Response

from gateway.access.keys import Caller
from gateway.api.body import refused
from gateway.api.encoders.common import MAX_INPUTS, EncoderOptions, sigmoid
from gateway.api.replies import json_reply
from gateway.requests.encode import floats
from gateway.requests.services import Services
from gateway.requests.token_ids import check_ids

Refused = Annotated[
    Any, refused("Baton scores each document's text as one piece, and does not support this", [], ["text"])
]


class RerankRequest(EncoderOptions):
    query: str = Field(min_length=1)
    documents: list[str] = Field(min_length=1, max_length=MAX_INPUTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(None, ge=1)
    raw_scores: bool = False  # logits, as in Text Embeddings Inference
    priority: Any = None  # accepted, with no effect

    rank_fields: Refused = None
    max_chunks_per_doc: Refused = None
    relevant_spans: Refused = None

    @field_validator("documents", mode="before", json_schema_input_type=list[str | dict[str, Any]])
    @classmethod
    def _as_texts(cls, value: Any) -> Any:
        if not isinstance(value, list) or len(value) > MAX_INPUTS:
            return value
        texts = [each.get("text") if isinstance(each, dict) else each for each in value]
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise ValueError(f'item {index} must be a string, or look like {{"text": "..."}}')
        return texts


async def rerank(services: Services, caller: Caller, body: RerankRequest) -> Response:
    model = await services.admission.admit(caller, body.model, ["rerank"])
    inputs = body.batch(services, caller, model, "documents")
    inputs.truncate |= body.max_tokens_per_doc is not None
    (query,) = [tokens async for tokens in inputs.tokenize([body.query], inputs.info.prompt)]
    check_ids(model, query.ids, "query")
    async for document in inputs.tokenize(body.documents):
        ids = document.ids[: body.max_tokens_per_doc]
        inputs.add(len(inputs.rows), query.ids, ids, whole=query.whole and document.whole)
    # Of two labels, the second means relevant. Its softmax is the sigmoid of the difference.
    logits = [row[0] if len(row) == 1 else row[1] - row[0] for row in map(floats, await inputs.run())]

    def result(index: int) -> dict[str, Any]:
        document = {"document": {"text": body.documents[index]}} if body.return_documents else {}
        score = logits[index] if body.raw_scores else sigmoid(logits[index])
        return {"index": index, "relevance_score": score, **document}

    results = [result(index) for index in sorted(range(len(logits)), key=lambda index: -logits[index])[: body.top_n]]
    meta = {"tokens": {"input_tokens": inputs.usage["prompt_tokens"]}}
    return json_reply(
        {
            "id": f"rerank-{caller.id}",
            "model": model.name,
            "results": results,
            "meta": meta,
            "usage": inputs.usage,
        }
    )
