"""An image's place in a message's text. So dialects, stored responses and fitted histories all handle only text."""

import re
import secrets
from collections.abc import Callable

_FENCE = f"<{secrets.token_hex(16)}>"  # which no client's text can hold
_PARTS = re.compile(f"\n?{_FENCE}(.*?){_FENCE}\n?", re.DOTALL)  # a dialect joins parts with line breaks


def mark(source: str) -> str:
    return f"{_FENCE}{source}{_FENCE}"


def sources(text: str) -> list[str]:
    return text.split(_FENCE)[1::2]  # a pattern would hold up every stream while it crossed a data URL


def rewrite(text: str, replacement: Callable[[str], str]) -> str:
    """With each mark replaced, given its source."""
    return "".join(replacement(piece) if at % 2 else piece for at, piece in enumerate(text.split(_FENCE)))


def as_parts(text: str) -> list[dict[str, str]]:
    """The content as a vision model's template takes it."""
    pieces = enumerate(_PARTS.split(text))
    return [{"type": "image"} if at % 2 else {"type": "text", "text": piece} for at, piece in pieces if at % 2 or piece]
