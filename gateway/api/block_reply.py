"""An answer as a row of blocks, each opened, grown and closed in turn: how Responses and Messages tell it."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from starlette.responses import Response

from gateway.api.replies import Json, Reply, event, json_reply
from gateway.errors import ApiError
from gateway.requests.generate import Generation
from gateway.text.answer import CallDelta, Delta, Token

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """One stretch of reasoning or text, or one call."""

    kind: Kind
    index: int
    call: CallDelta  # for a call, its first piece
    pieces: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # of a text, when logprobs were asked for

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """A reply told in blocks. A dialect says which events mark each step; a plain reply sends only `whole`."""

    def __init__(self, generation: Generation, shows_reasoning: bool = True) -> None:
        super().__init__(generation)
        self.blocks: list[Block] = []
        self.last = Delta(0)  # at the end, it has the reason
        self._shows_reasoning = shows_reasoning
        self._events: list[Json] = []
        self._length = 0  # of the text so far

    @abstractmethod
    def began(self) -> None: ...
    @abstractmethod
    def opened(self, block: Block) -> None: ...
    @abstractmethod
    def grew(self, block: Block, piece: str, tokens: list[Token]) -> None: ...
    @abstractmethod
    def closed(self, block: Block, cut_short: bool) -> None: ...
    @abstractmethod
    def ended(self) -> None: ...
    @abstractmethod
    def failed(self, error: ApiError) -> None: ...
    @abstractmethod
    def whole(self) -> Json: ...

    def emit(self, kind: str, /, **fields: object) -> None:
        self._events.append({"type": kind, **fields})

    async def plain(self) -> Response:
        self.news(await self.generation.collect())
        self.closing()
        return json_reply(self.whole())

    def opening(self) -> bytes:
        self.began()
        return self._flush()

    def news(self, deltas: list[Delta]) -> bytes:
        for delta in deltas:
            self.last = delta
            for call in delta.calls:
                if call.name is None:  # the rest of the open call came before any text that was merged with it
                    self._grow("call", call.arguments)
            if self._shows_reasoning:
                self._grow("reasoning", delta.reasoning)
            self._length += len(delta.text)
            own = [token for token in delta.tokens if token.offset < self._length and not token.is_thought]
            self._grow("text", delta.text, own)
            for call in delta.calls:
                if call.name is not None:
                    self._open("call", call)
                    self._grow("call", call.arguments)
        return self._flush()

    def closing(self) -> bytes:
        if not self.blocks:
            self._open("text")
        self.closed(self.blocks[-1], cut_short=self.last.finish == "length")
        self.ended()
        return self._flush()

    def failing(self, error: ApiError) -> bytes:
        self.failed(error)
        return self._flush()

    def _open(self, kind: Kind, call: CallDelta | None = None) -> None:
        if self.blocks:
            self.closed(self.blocks[-1], cut_short=False)
        self.blocks.append(Block(kind, len(self.blocks), call or CallDelta(0)))
        self.opened(self.blocks[-1])

    def _grow(self, kind: Kind, piece: str, tokens: list[Token] | None = None) -> None:
        if piece:
            if not self.blocks or self.blocks[-1].kind != kind:
                self._open(kind)
            block = self.blocks[-1]
            block.pieces.append(piece)
            block.tokens += tokens or ()
            self.grew(block, piece, tokens or [])

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return named_events(events)


def named_events(events: list[Json]) -> bytes:
    return b"".join(b"event: %s\n%s" % (each["type"].encode(), event(each)) for each in events)
