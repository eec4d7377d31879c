"""A response, and the events that build it."""

import itertools
import time

import orjson
from starlette.responses import Response

from gateway.api.block_reply import Block, BlockReply, named_events
from gateway.api.replies import Json, token_logprobs
from gateway.api.responses import codex
from gateway.api.responses.items import ConversationItem
from gateway.api.responses.request import ResponseRequest
from gateway.api.responses.tools import qualified
from gateway.errors import ApiError
from gateway.requests.generate import Generation
from gateway.requests.store import StoredResponse
from gateway.text.answer import Token
from workers.common.transport import Write

_PREFIX = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_CUSTOM_EVENT = "response.custom_tool_call_input"


def _new_response(body: ResponseRequest, request_id: str) -> Json:
    form = body.text.format
    return {
        "id": f"resp_{request_id}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "model": body.model or "",
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "top_logprobs": body.top_logprobs,
        "tools": [tool.echo() for tool in body.tools],
        "tool_choice": body.tool_choice.echo(),
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": {"type": form.type, **form.details}},
        "reasoning": {
            "effort": body.reasoning.effort,
            "summary": None if body.reasoning.summary == "none" else body.reasoning.summary,
        },
        "truncation": body.truncation,
        "metadata": body.metadata,
        "store": body.store,
    }


def _failure(response: Json, error: ApiError) -> list[Json]:
    """The events that end a stream in an error."""
    code = "rate_limit_exceeded" if error.status == 429 else "server_error"
    code = error.code if error.code == "context_length_exceeded" else code
    failed = response | {"status": "failed", "error": {"code": code, "message": str(error)}, "store": False}
    return [
        # The schema has the error's fields at the top, and the SDKs raise only if they are under "error" too.
        {"type": "error", "code": error.code, "message": str(error), "param": error.param, **error.body},
        {"type": "response.failed", "response": failed},
    ]


def overflow_stream(body: ResponseRequest, request_id: str, error: ApiError) -> Response:
    """The stream for a prompt that is too long."""
    response: Json = _new_response(body, request_id) | {"output": []}
    events: list[Json] = [{"type": "response.created", "response": response}]
    if codex.can_compact(body):
        full = response | codex.full_response(request_id)
        events.append({"type": "response.output_item.done", "output_index": 0, "item": full["output"][0]})
        events.append({"type": "response.completed", "response": full})
    else:
        events += _failure(response, error)
    numbered = [each | {"sequence_number": number} for number, each in enumerate(events)]
    return Response(named_events(numbered), media_type="text/event-stream")


class ResponseReply(BlockReply):
    def __init__(self, generation: Generation, body: ResponseRequest, earlier: tuple[bytes, ...]) -> None:
        super().__init__(generation)
        self._earlier = earlier
        self._keeper = generation.services.records.responses
        self._numbers = itertools.count()
        self._output: list[Json] = []
        sampling = generation.answers[0].request.sampling
        self._response: Json = _new_response(body, self.request_id) | {
            "model": generation.model.public_name,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
        }
        self._summarises = body.reasoning.summary not in (None, "none")
        self._tools = {qualified(tool.namespace, tool.name): tool for tool in body.offers}

    async def plain(self) -> Response:
        reply = await super().plain()
        await self._keeper.saved(self._response["id"])
        return reply

    async def last_events(self, news: bytes, write: Write) -> bytes:
        """Once it has the closing, a client may name the response at another gateway. No token waits for that."""
        closing = self.closing()
        if self._keeper.database is None:
            return news + closing
        await write(news)
        await self._keeper.saved(self._response["id"])
        return closing

    def emit(self, kind: str, /, **fields: object) -> None:
        super().emit(kind, sequence_number=next(self._numbers), **fields)

    def whole(self) -> Json:
        return self._response | {"output": self._output}

    def began(self) -> None:
        self.emit("response.created", response=self.whole())
        self.emit("response.in_progress", response=self.whole())

    def opened(self, block: Block) -> None:
        self.emit("response.output_item.added", output_index=block.index, item=self._item(block, "in_progress", []))
        if block.kind != "call":
            self.emit("response.content_part.added", **self._place(block), part=self._part(block))
        if self._has_summary(block):
            self._emit_summary("part.added", block, part=_summary(block))

    def grew(self, block: Block, piece: str, tokens: list[Token]) -> None:
        logprobs = {"logprobs": self._logprobs(tokens)} if block.kind == "text" else {}
        name = _CUSTOM_EVENT if block.call.custom else _EVENT[block.kind]
        self.emit(f"{name}.delta", **self._place(block), delta=piece, **logprobs)
        if self._has_summary(block):
            self._emit_summary("text.delta", block, delta=piece)

    def closed(self, block: Block, cut_short: bool) -> None:
        place, part = self._place(block), self._part(block)
        if self._has_summary(block):
            self._emit_summary("text.done", block, text=block.text)
            self._emit_summary("part.done", block, part=_summary(block))
        if block.call.custom:
            self.emit(f"{_CUSTOM_EVENT}.done", **place, input=block.text)
        elif block.kind == "call":
            self.emit(f"{_EVENT['call']}.done", **place, name=self._names(block)["name"], arguments=block.text)
        else:
            logprobs = {"logprobs": part["logprobs"]} if block.kind == "text" else {}
            self.emit(f"{_EVENT[block.kind]}.done", **place, text=block.text, **logprobs)
            self.emit("response.content_part.done", **place, part=part)
        self._output.append(self._item(block, "incomplete" if cut_short else "completed", [part]))
        self.emit("response.output_item.done", output_index=block.index, item=self._output[-1])

    def ended(self) -> None:
        if self.last.finish == "length":
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        self._response["usage"] = self._usage()
        if self._response["store"]:  # before the last event, after which the client may name it
            output = tuple(ConversationItem.model_validate(item).encode() for item in self._output)
            stored = StoredResponse(orjson.dumps(self.whole()), self._earlier, output)
            self._response["store"] = self._keeper.put(self.generation.caller.key.name, self._response["id"], stored)
        self.emit(f"response.{self._response['status']}", response=self.whole())

    def failed(self, error: ApiError) -> None:
        for fields in _failure(self.whole(), error):
            self.emit(fields.pop("type"), **fields)

    def _has_summary(self, block: Block) -> bool:
        return self._summarises and block.kind == "reasoning"

    def _emit_summary(self, step: str, block: Block, **fields: object) -> None:
        place = {"item_id": self._id(block), "output_index": block.index, "summary_index": 0}
        self.emit(f"response.reasoning_summary_{step}", **place, **fields)

    def _names(self, block: Block) -> Json:
        """A call's tool, as the client knows it."""
        tool = self._tools.get(block.call.name or "")
        return (
            {"name": tool.name, "namespace": tool.namespace} if tool and tool.namespace else {"name": block.call.name}
        )

    def _id(self, block: Block) -> str:
        return f"{'ctc' if block.call.custom else _PREFIX[block.kind]}_{self.request_id}_{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, status: str, content: list[Json]) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "call":
            kind, field = ("custom_tool_call", "input") if block.call.custom else ("function_call", "arguments")
            return item | {"type": kind, "call_id": block.call.id, **self._names(block), field: block.text}
        if block.kind == "reasoning":
            summary = [_summary(block)] if self._summarises and content else []
            return item | {"type": "reasoning", "summary": summary, "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self._logprobs(block.tokens)}

    def _logprobs(self, tokens: list[Token]) -> list[Json]:
        return token_logprobs(tokens, self.generation.model.tokenizer.vocabulary)

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            # OpenAI counts writes to its cache because it charges for them. Here they cost nothing.
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _summary(block: Block) -> Json:
    return {"type": "summary_text", "text": block.text}
