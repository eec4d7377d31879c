"""Prompts to token ids, off the event loop."""

import os
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from gateway.errors import ApiError, PromptTooLong
from gateway.text.infill import find_infill
from gateway.text.turns.layout import thinking_after
from gateway.text.turns.style import detect
from gateway.text.turns.template import printing_calls
from gateway.text.vocabulary import Vocabulary
from workers.common.encoding import EncodeError, encode_in_turn
from workers.protocol.messages import EncodeRequest, TokenizerInfo

RemoteEncode = Callable[[EncodeRequest], Awaitable[list[int]]]


class Tokenizer:
    """A model's tokenizer and chat template, run here or, if only it can, by a worker."""

    def __init__(self, info: TokenizerInfo, vocab_size: int, remote: RemoteEncode) -> None:
        self.vocabulary = Vocabulary(info, vocab_size)
        self.prefix_ids = info.prefix_ids
        self.suffix_ids = info.suffix_ids
        self.turn_end = info.turn_end
        options = printing_calls(info.options) if info.backend else info.options  # a worker uses its own template
        self.local = _build(info.backend, options) if info.backend else None
        self.style = detect(options, self.vocabulary)
        self.infill = find_infill(self.vocabulary.pieces)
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
        opening = "" if thinking == "begun" else style.thought.open
        return prompt + await self.encode_markers(opening + style.thought.close + style.thought.gap)

    async def encode_markers(self, text: str) -> list[int]:
        """The ids of a part of one of the style's forms."""
        spelt = {ord(mark): self.vocabulary.pieces[index].decode() for index, mark in self.style.marks.items()}
        return await self._encode(EncodeRequest(text=text.translate(spelt)))

    async def _encode(self, request: EncodeRequest) -> list[int]:
        if self.local is None:
            return await self._remote(request)
        try:
            return await encode_in_turn(self.local, request)
        except EncodeError as error:
            if error.tokens and request.max_context:
                raise PromptTooLong(str(error), error.param, error.tokens, request.max_context) from error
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
