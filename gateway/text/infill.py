"""Fill-in-the-middle: how code models are asked for the text between a prefix and a suffix."""

from typing import NamedTuple


class InfillForm(NamedTuple):
    """The tokens that stand before the prefix, before the suffix and before the answer."""

    prefix: str
    suffix: str
    middle: str
    stops: tuple[str, ...] = ()  # tokens that end the answer, which a chat model's config leaves out
    suffix_first: bool = False

    def prompt(self, prefix: str, suffix: str) -> str:
        parts = [self.prefix + prefix, self.suffix + suffix]
        return "".join(parts[::-1] if self.suffix_first else parts) + self.middle


FORMS = [
    InfillForm(  # Qwen and CodeGemma
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>"),
    ),
    InfillForm("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<|endoftext|>", "<file_sep>")),  # StarCoder
    InfillForm("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    InfillForm("[PREFIX]", "[SUFFIX]", "", suffix_first=True),  # Codestral
]


def find_infill(pieces: list[bytes]) -> tuple[InfillForm, list[int]] | None:
    """The form whose tokens a vocabulary has, and the ids of its stops."""
    ids = {piece: index for index, piece in enumerate(pieces) if piece.startswith((b"<", b"["))}
    for form in FORMS:
        if all(token.encode() in ids for token in (form.prefix, form.suffix, form.middle) if token):
            return form, [ids[stop.encode()] for stop in form.stops if stop.encode() in ids]
    return None
