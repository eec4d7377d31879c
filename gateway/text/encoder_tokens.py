"""An encoder's texts to tokens, a piece at a time: while it works, a tokenizer needs some 500 bytes for each token."""

import unicodedata
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from workers.common.fair_pool import FairPool

PIECE = 16384  # characters tokenised at once
UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")

# One thread for a key bounds that memory. Its requests take turns on it piece by piece.
_POOL = FairPool(1, "tokenize")


def compact(numbers: Any = ()) -> "array[int]":
    """The numbers as an array, since a list of ints would take nine times the memory."""
    return array("i", numbers)


@dataclass
class TokenizedText:
    """A text's own tokens, with no special ones around them."""

    ids: "array[int]" = field(default_factory=compact)
    whole: bool = True  # False if tokenising stopped early
    # For a tagger only: each token's characters, and whether it continues the word before it.
    starts: "array[int]" = field(default_factory=compact)
    ends: "array[int]" = field(default_factory=compact)
    continues: bytearray = field(default_factory=bytearray)

    def extend(self, later: "TokenizedText", offset: int) -> None:
        self.ids += later.ids
        self.starts.extend(start + offset for start in later.starts)
        self.ends.extend(end + offset for end in later.ends)
        self.continues += later.continues


Encode = Callable[[list[str]], Awaitable[list[TokenizedText]]]


async def tokenize(encode: Encode, texts: list[str], enough: int) -> AsyncIterator[TokenizedText]:
    """Each text's tokens, in order. A long text is read only until it has more than `enough`."""
    for group in _groups(texts):
        if len(group[0]) <= PIECE:
            for tokens in await encode(group):
                yield tokens
            continue
        tokens = TokenizedText()
        for offset, piece in _pieces(group[0]):
            if len(tokens.ids) > enough:
                tokens.whole = False
                break
            tokens.extend((await encode([piece]))[0], offset)
        yield tokens


async def encode_locally(backend: Any, with_offsets: bool, texts: list[str]) -> list[TokenizedText]:
    """Tokenise here. Text that spells a special token becomes that token, as in transformers' pipelines."""

    def work() -> list[TokenizedText]:
        if not with_offsets:
            return [
                TokenizedText(compact(each.ids)) for each in backend.encode_batch_fast(texts, add_special_tokens=False)
            ]
        knows_words = bool(getattr(backend.model, "continuing_subword_prefix", None))
        encodings = backend.encode_batch(texts, add_special_tokens=False)
        return [_located(text, each, knows_words) for text, each in zip(texts, encodings, strict=True)]

    return await _POOL.run(work)


def share(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps. The longer loses first, as in transformers' `longest_first`."""
    if first > second:
        return share(second, first, room)[::-1]
    first = min(first, room // 2)
    return first, min(second, room - first)


def _groups(texts: list[str]) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for text in texts:
        if group and size + len(text) > PIECE:
            yield group
            group, size = [], 0
        group.append(text)
        size += len(text)
    yield group


def _pieces(text: str) -> Iterator[tuple[int, str]]:
    """Cut just before a run of spaces, where a tokenizer starts a new word anyway."""
    start = 0
    while start < len(text):
        piece = text[start : start + PIECE]
        if start + PIECE < len(text):
            piece = piece[: max(0, piece.rfind(" "))].rstrip(" ") or piece
        yield start, piece
        start += len(piece)


def _located(text: str, encoding: Any, knows_words: bool) -> TokenizedText:
    """WordPiece knows its words. To SentencePiece "Paris," is one, and so is a whole Chinese sentence."""
    tokens = TokenizedText(compact(encoding.ids))
    last_word, last_start, last_end = None, 0, 0
    for word, (start, end) in zip(encoding.word_ids, encoding.offsets, strict=True):
        joined = word is not None and word == last_word
        if joined and not knows_words and start >= last_end and text[last_start:last_end].strip():
            joined = _in_word(text[start - 1 : start]) and _in_word(text[start : start + 1])
        tokens.starts.append(start)
        tokens.ends.append(end)
        tokens.continues.append(joined)
        last_word, last_start, last_end = word, start, end
    return tokens


def _in_word(char: str) -> bool:
    is_letter = bool(char) and unicodedata.category(char)[0] in "LMN"  # or a mark, or a digit
    return is_letter and not unicodedata.name(char, "").startswith(UNSPACED_SCRIPTS)
