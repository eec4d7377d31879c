"""Loads a model's tokenizer, and describes it so that the gateway can use it without torch."""

import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from workers.protocol.errors import StartupError
from workers.protocol.messages import TokenizerInfo

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def load_tokenizer(folder: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder)
    except Exception as error:
        raise StartupError(f"Could not load the tokenizer in {folder}: {error}") from error


def describe(tokenizer: Any) -> TokenizerInfo:
    plain = tokenizer.encode("a", add_special_tokens=False)
    wrapped = tokenizer.encode("a")
    start = next(at for at in range(len(wrapped)) if wrapped[at : at + len(plain)] == plain)
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    pieces = _pieces(tokenizer)
    words = tokenizer.encode(" a a", add_special_tokens=False)
    options = {
        **tokenizer.special_tokens_map,
        "chat_template": tokenizer.chat_template,
        "chat_control_tokens": tokenizer.chat_control_tokens,
    }
    return TokenizerInfo(
        backend=tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None,
        options=options,
        prefix_ids=wrapped[:start],
        suffix_ids=wrapped[start + len(plain) :],
        turn_end=None,
        pieces=[piece.decode("latin-1") for piece in pieces],
        special_ids=sorted(special | set(tokenizer.all_special_ids)),
        strips_space=len(tokenizer.decode(words).encode()) < sum(len(pieces[index]) for index in words),
    )


def _pieces(tokenizer: Any) -> list[bytes]:
    """The bytes that each id adds to a text. With these, decoding a stream is a table look-up."""

    def after_a_word(token: str) -> bytes:
        text: str = tokenizer.convert_tokens_to_string(["a", token])
        return text.removeprefix("a").encode(errors="replace")

    tokens = tokenizer.convert_ids_to_tokens(list(range(max(tokenizer.get_vocab().values()) + 1)))
    added = tokenizer.added_tokens_decoder
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    textual = not any(isinstance(token, bytes) for token in tokens)
    byte_level = textual and after_a_word("Ġa") == b" a"
    byte_fallback = textual and "<0x41>" in tokens and after_a_word("<0x41>") == b"A"

    def piece(index: int, token: str | bytes | None) -> bytes:
        if not isinstance(token, str):
            return token or b""
        if byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if index in added and (byte_level or not textual or added[index].special):
            return token.encode()
        if byte_level and all(char in byte_of for char in token):
            return bytes(byte_of[char] for char in token)
        return after_a_word(token)

    return [piece(index, token) for index, token in enumerate(tokens)]
