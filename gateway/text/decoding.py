"""Token ids to text, a token at a time."""

import codecs

from workers.protocol.messages import TokenizerInfo


class Vocabulary:
    def __init__(self, info: TokenizerInfo, size: int) -> None:
        self.pieces = [piece.encode("latin-1") for piece in info.pieces]
        self.pieces += [b""] * (size - len(self.pieces))  # models pad their vocabularies beyond the tokenizer's
        self.special = frozenset(index for index in info.special_ids if index < size)
        self.strips_space = info.strips_space
        self.special_by_text = {self.pieces[index].decode(errors="replace"): index for index in self.special}


class Decoder:
    """A character whose bytes span tokens comes out with the last of them. One that never ends doesn't come out."""

    def __init__(self, vocabulary: Vocabulary, continues_text: bool = False) -> None:
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._strip = vocabulary.strips_space and not continues_text

    def push(self, token: int, show_special: bool = False) -> str:
        if token in self._vocabulary.special and not show_special:
            return ""
        piece = self._vocabulary.pieces[token]
        if self._strip and piece:
            piece, self._strip = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def push_all(self, tokens: list[int]) -> str:
        if self._strip or not self._vocabulary.special.isdisjoint(tokens):
            return "".join(map(self.push, tokens))
        return self._utf8.decode(b"".join(map(self._vocabulary.pieces.__getitem__, tokens)))
