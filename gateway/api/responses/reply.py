"""A response, and the events that build it."""

import itertools
import time

import orjson

from gateway.api.block_reply import Block, BlockReply
from gateway.api.http import Call
from gateway.api.replies import Json, token_logprobs
from gateway.api.responses.items import Item
from gateway.api.responses.request import ResponseRequest
from gateway.errors import ApiError
from gateway.generation import Generation
from gateway.store import Stored
from gateway.text.answer import Token

_PREFIX = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class Reply(BlockReply):
    def __init__(self, call: Call, generation: Generation, body: ResponseRequest, earlier: tuple[bytes, ...]) -> None:
        super().__init__(call, generation)
        self._earlier = earlier
        self._numbers = itertools.count()
        self._output: list[Json] = []
        sampling = generation.answers[0].request.sampling
        form = body.text.format
        self._response: Json = {
            "id": f"resp_{call.id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": generation.model.name,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "max_output_tokens": body.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_logprobs": body.top_logprobs,
            "tools": [{"type": "function", **tool.function} for tool in body.tools],
            "tool_choice": body.tool_choice.echo(),
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": {"type": form.type, **form.details}},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "truncation": "disabled",
            "metadata": body.metadata,
            "store": body.store,
        }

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

    def grew(self, block: Block, piece: str, tokens: list[Token]) -> None:
        logprobs = {"logprobs": self._logprobs(tokens)} if block.kind == "text" else {}
        self.emit(f"{_EVENT[block.kind]}.delta", **self._place(block), delta=piece, **logprobs)

    def closed(self, block: Block, cut_short: bool) -> None:
        place, part = self._place(block), self._part(block)
        if block.kind == "call":
            self.emit(f"{_EVENT['call']}.done", **place, name=block.call.name, arguments=block.text)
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
            output = tuple(Item.model_validate(item).encode() for item in self._output)
            stored = Stored(orjson.dumps(self.whole()), self._earlier, output)
            self._response["store"] = self.call.services.store.put(
                self.call.caller.key.name, self._response["id"], stored
            )
        self.emit(f"response.{self._response['status']}", response=self.whole())

    def failed(self, error: ApiError) -> None:
        # The schema has the error's fields at the top, and the SDKs raise only if they are under "error" too.
        self.emit("error", code=error.code, message=str(error), param=error.param, **error.body)
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}, "store": False}
        self.emit("response.failed", response=self.whole())

    def _id(self, block: Block) -> str:
        return f"{_PREFIX[block.kind]}_{self.call.id}_{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, status: str, content: list[Json]) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "call":
            call = block.call
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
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
