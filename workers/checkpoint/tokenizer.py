"""Loads a model's tokenizer, and describes it so that the gateway can use it without torch."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoTokenizer, TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from workers.checkpoint.gguf import index as gguf_index
from workers.checkpoint.remote_code import is_untrusted
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.protocol.launch import Launch
from workers.protocol.messages import TokenizerInfo

log = logging.getLogger("baton")

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# For a model that has no template. Such a model has no token that ends a turn, so the next "User:" ends it.
PLAIN_TURN_END = "\nUser:"
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def load_tokenizer(launch: Launch) -> Any:
    """The model's tokenizer, with the user's overrides."""
    settings = launch.settings
    folder = launch.tokenizer_folder or launch.folder
    if (gguf := gguf_index.read(folder)) and gguf.tokenizer_problem:
        raise StartupError(
            f"{settings.tokenizer or settings.model} is a GGUF file with {gguf.tokenizer_problem}, so Baton can't "
            "build its tokenizer. Name the original model with --tokenizer."
        )
    kind = TokenizersBackend if gguf else AutoTokenizer  # which would rebuild some families' with their usual tokens
    try:
        tokenizer = kind.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        if is_untrusted(error):
            fix = "It is Python code from the model's repository. Read it, and if you trust it add --trust-remote-code."
        else:
            fix = f"{type(error).__name__}: {error}\nName another with --tokenizer."
            if settings.trust_remote_code:
                fix += f" If it is remote code, it may not fit transformers {transformers.__version__}."
        raise StartupError(f"Could not load the tokenizer of {settings.tokenizer or settings.model}. {fix}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of missing files
        raise StartupError(f"{settings.tokenizer or settings.model} has no tokenizer files. Name one with --tokenizer.")
    for name, index in (("bos", settings.bos_id), ("pad", settings.pad_id)):
        if index is not None:
            if index >= len(tokenizer):
                raise StartupError(f"--{name}-id must be from 0 to {len(tokenizer) - 1} for this tokenizer.")
            setattr(tokenizer, f"{name}_token", tokenizer.convert_ids_to_tokens(index))
    if settings.chat_template is not None:
        tokenizer.chat_template = _read_template(settings.chat_template, tokenizer)
    elif (own := folder / "chat_template.jinja").is_file() and not own.read_text(encoding="utf-8-sig").strip():
        # transformers lets it override the template in tokenizer_config.json.
        raise StartupError(f"{own} is empty. Restore it or delete it, or use --chat-template.")
    tokenizer.chat_template = tokenizer.chat_template or _processors_template(folder) or PLAIN_TEMPLATE
    return tokenizer


def _processors_template(folder: Path) -> Any:
    """The template of a model that also takes images, from the files that only transformers' processors read."""
    for path in (folder / "processor_config.json", folder / "chat_template.json"):
        try:
            if path.is_file() and (template := json.loads(path.read_bytes()).get("chat_template")):
                return template
        except (ValueError, AttributeError) as error:
            raise StartupError(
                f"{path.name} is not a JSON object ({error}). Mend it, or use --chat-template."
            ) from None
    return None


def warn_of_plain_template(tokenizer: Any) -> None:
    if tokenizer.chat_template == PLAIN_TEMPLATE:
        log.warning('The model has no chat template, so a chat is "User:" and "Assistant:" lines. See --chat-template.')


def _read_template(setting: str, tokenizer: Any) -> str:
    try:
        is_text = "{{" in setting or "{%" in setting
        template = setting if is_text else Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(
            f"--chat-template is neither Jinja nor a UTF-8 file that can be read ({error}). Check the path."
        ) from None
    if not template.strip():
        raise StartupError(f"--chat-template {setting} is empty. Write the template there, or leave the setting out.")
    chat = [{"role": "user", "content": "Hi"}]
    try:
        text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    except Exception as error:
        raise StartupError(
            f"--chat-template fails on a chat of one message ({error}). Correct it, or leave it out."
        ) from None
    if not text.strip():
        raise StartupError("--chat-template makes an empty prompt of a chat. Correct it, or leave it out.")
    return template


def describe(tokenizer: Any, settings: ModelSettings) -> TokenizerInfo:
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
        "response_template": tokenizer.response_template,
    }
    return TokenizerInfo(
        backend=tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None,
        options=options,
        prefix_ids=wrapped[:start] if settings.bos_id is None else [settings.bos_id],
        suffix_ids=wrapped[start + len(plain) :],
        turn_end=PLAIN_TURN_END if tokenizer.chat_template == PLAIN_TEMPLATE else None,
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
    textual = not any(isinstance(token, bytes) for token in tokens)
    byte_of = _byte_alphabet(tokenizer, set(tokens)) if textual else {}
    byte_level, alphabet, as_latin = bool(byte_of), set(byte_of), str.maketrans(byte_of)
    byte_fallback = textual and "<0x41>" in tokens and after_a_word("<0x41>") == b"A"

    def piece(index: int, token: str | bytes | None) -> bytes:
        if not isinstance(token, str):
            return token or b""
        if byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if index in added and (byte_level or not textual or added[index].special):
            return token.encode()
        if byte_level and alphabet.issuperset(token):
            return token.translate(as_latin).encode("latin-1")
        return after_a_word(token)

    return [piece(index, token) for index, token in enumerate(tokens)]


def _byte_alphabet(tokenizer: Any, tokens: set[Any]) -> dict[str, int]:
    """The characters that stand for bytes in its tokens, GPT-2's way or ByT5's. Empty if tokens are plain text."""
    for char_of in (bytes_to_unicode(), {byte: chr(byte) for byte in range(256)}):
        spelt = [char_of[byte] for byte in "a é".encode()]
        if tokens.issuperset(spelt) and tokenizer.convert_tokens_to_string(spelt) == "a é":
            return {char: byte for byte, char in char_of.items()}
    return {}
