"""A message, the events that build it, and errors in Anthropic's form."""

import json

import orjson

from gateway.api.anthropic.request import MessagesRequest
from gateway.api.block_reply import Block, BlockReply
from gateway.api.replies import Json
from gateway.errors import ApiError, PromptTooLong
from gateway.requests.generate import Generation
from gateway.text.answer import Token

_DELTA = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    kind = _ERROR.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if error.code == "context_length_exceeded":  # Anthropic's clients know an overflow by these words and numbers
        sizes = f"{error.tokens} tokens > {error.maximum} maximum. " if isinstance(error, PromptTooLong) else ""
        message = f"prompt is too long: {sizes}{message}"
    return {"type": "error", "error": {"type": kind, "message": message, "param": error.param, "code": error.code}}


class MessageReply(BlockReply):
    def __init__(self, generation: Generation, body: MessagesRequest) -> None:
        super().__init__(generation, shows_reasoning=body.thinks and body.thinking.display != "omitted")
        self._stops = body.stop_sequences
        self._limit_lowered = generation.answers[0].request.max_tokens < body.max_tokens

    def whole(self) -> Json:
        return {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.generation.model.public_name,
            "content": [_content(block) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def idle(self) -> bytes:
        self.emit("ping")
        return self._flush()

    def began(self) -> None:
        self.emit("message_start", message=self.whole())

    def opened(self, block: Block) -> None:
        self.emit("content_block_start", index=block.index, content_block=_content(block))

    def grew(self, block: Block, piece: str, tokens: list[Token]) -> None:
        kind, name = _DELTA[block.kind]
        self.emit("content_block_delta", index=block.index, delta={"type": kind, name: piece})

    def closed(self, block: Block, cut_short: bool) -> None:
        self.emit("content_block_stop", index=block.index)

    def ended(self) -> None:
        self.emit("message_delta", delta=self._ending(), usage=self._usage())
        self.emit("message_stop")

    def failed(self, error: ApiError) -> None:
        self.emit("error", error=error_body(error)["error"])

    def _ending(self) -> Json:
        if self.last.stop in self._stops:  # any other is the template's end of a turn
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop}
        length = "model_context_window_exceeded" if self._limit_lowered else "max_tokens"
        reasons = {None: None, "stop": "end_turn", "length": length, "tool_calls": "tool_use"}
        return {"stop_reason": reasons[self.last.finish], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # here the three kinds add up to the prompt
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Json | orjson.Fragment:
    """A call's arguments as the model wrote them, so that no number is rounded, or {} if they were cut short."""
    try:
        json.loads(arguments, parse_int=str, parse_float=str)  # orjson would refuse a number like 1e999
    except (ValueError, RecursionError):
        return {}
    return orjson.Fragment(arguments)
