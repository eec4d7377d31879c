"""Prompts to token ids, off the event loop."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gateway.errors import ApiError
from gateway.text.decoding import Vocabulary
from gateway.text.turns.layout import thinking_after
from gateway.text.turns.style import detect
from workers.protocol.encoding import PIECE, EncodeError, encode, size
from workers.protocol.messages import EncodeRequest, TokenizerInfo

RemoteEncode = Callable[[EncodeRequest], Awaitable[list[int]]]

# Long prompts take turns, which bounds the tokenizer's memory, and short ones don't queue behind them.
LONG_LANE = ThreadPoolExecutor(1, "tokenize-long")
SHORT_LANE = ThreadPoolExecutor(2, "tokenize")


class Tokenizer:
    def __init__(self, info: TokenizerInfo, vocab_size: int, remote: RemoteEncode) -> None:
        self.vocabulary = Vocabulary(info, vocab_size)
        self.prefix_ids = info.prefix_ids
        self.suffix_ids = info.suffix_ids
        self.turn_end = info.turn_end
        self.local = _build(info.backend, info.options) if info.backend else None
        self.style = detect(info.options, self.vocabulary)
        self._remote = remote

    async def encode_text(self, text: str, max_context: int | None = None, *, add_special: bool = True) -> list[int]:
        ids = await self._encode(EncodeRequest(text=text, max_context=max_context))
        if not add_special:
            return ids
        has_prefix = ids[: len(self.prefix_ids)] == self.prefix_ids  # the client wrote the BOS itself
        return ([] if has_prefix else self.prefix_ids) + ids + self.suffix_ids

    async def encode_chat(
        self, messages: list[dict[str, Any]], template_kwargs: dict[str, Any], max_context: int | None = None
    ) -> list[int]:
        ids = await self._encode(
            EncodeRequest(messages=messages, template_kwargs=template_kwargs, max_context=max_context)
        )
        return ids if self.turn_end is None else self.prefix_ids + ids + self.suffix_ids

    async def without_thinking(self, prompt: list[int]) -> list[int]:
        """For a template that can't turn reasoning off: the prompt, and then an empty thought."""
        style, thinking = self.style, thinking_after(prompt, self.style, self.vocabulary)
        if style.thought is None or not (thinking == "begun" or style.calls.text_openers):
            return prompt
        text = ("" if thinking == "begun" else style.thought.open) + style.thought.close + style.thought.gap
        spelt = {ord(mark): self.vocabulary.pieces[index].decode() for index, mark in style.marks.items()}
        return prompt + await self._encode(EncodeRequest(text=text.translate(spelt)))

    async def _encode(self, request: EncodeRequest) -> list[int]:
        if self.local is None:
            return await self._remote(request)
        try:
            lane = LONG_LANE if size(request) > PIECE else SHORT_LANE
            return await asyncio.get_running_loop().run_in_executor(lane, encode, self.local, request)
        except EncodeError as error:
            raise ApiError(str(error), error.param, code=error.code) from error


def _build(backend: str, options: dict[str, Any]) -> Any:
    # Imported late because it takes a second. `AutoTokenizer` would bring torch with it; this class doesn't.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would spin on the workers' cores
    from transformers import PreTrainedTokenizerFast

    with tempfile.TemporaryDirectory() as folder:  # given an object instead, it makes a copy of tens of megabytes
        path = Path(folder, "tokenizer.json")
        path.write_text(backend, encoding="utf-8")
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path), **options)
    tokenizer.backend_tokenizer.no_truncation()  # some tokenizer.json files ask for both
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer
