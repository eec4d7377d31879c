"""A tokenizer's pieces, which is all that decoding and grammars need of it."""

from workers.protocol.messages import TokenizerInfo


class Vocabulary:
    """Each token id's bytes, and which ids are special."""

    def __init__(self, info: TokenizerInfo, size: int) -> None:
        self.pieces = [piece.encode("latin-1") for piece in info.pieces]
        self.pieces += [b""] * (size - len(self.pieces))  # models pad their vocabularies beyond the tokenizer's
        self.special = frozenset(index for index in info.special_ids if index < size)
        self.strips_space = info.strips_space
        self.special_by_text = {self.pieces[index].decode(errors="replace"): index for index in self.special}
