"""Text to ids. The gateway runs this itself, unless the tokenizer exists only as Python code in the worker."""

import inspect
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from workers.protocol.messages import EncodeRequest

PIECE = 16384  # characters that are cheap to tokenise; while it works, a tokenizer takes some 500 bytes a token


class EncodeError(Exception):
    """The request is at fault. Carries a message, the field to blame and OpenAI's code."""

    def __init__(self, message: str, param: str, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def size(request: EncodeRequest) -> int:
    """About how many characters the client gave a template to print."""
    return len(request.text) + sum(len(value) if isinstance(value, str) else 8 for value in _clients_values(request))


def encode(tokenizer: Any, request: EncodeRequest) -> list[int]:
    """No BOS is added here: a chat's comes from its template, and a text's from `TokenizerInfo.prefix_ids`."""
    text = request.text if request.messages is None else _render(tokenizer, request, tokenize=False)
    if request.max_context:
        _check_length(tokenizer, text, request.max_context, "prompt" if request.messages is None else "messages")
    if request.messages is None or not _added_tokens(tokenizer).search(_clients_text(request)):
        return _encode_text(tokenizer, text)
    # The slower way, in which "<|im_end|>" in a message stays text.
    return _encode_sanitised(tokenizer, request)


def _encode_sanitised(tokenizer: Any, request: EncodeRequest) -> list[int]:
    """transformers marks the control tokens in a client's strings, and then encodes them as text. It has two gaps."""
    added = _added_tokens(tokenizer)
    template = tokenizer.get_chat_template(None, request.template_kwargs.get("tools"))
    found = {token: token for token in added.findall(_clients_text(request))}
    marked = tokenizer._mark_chat_inputs(template, [], None, None, found, True, False)[-1]
    mark = partial(added.sub, lambda match: marked.get(match[0], match[0]))

    # It marks no keys, but a schema's properties and a call's arguments have the client's.
    options = {"sanitize_control_tokens": True, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
    ids = list(_render(tokenizer, _edited(request, keys=mark, values=str), **options))
    # A template that prints a dict as Python does escapes the marks, and lets the tokens through.
    text = _render(tokenizer, _edited(request, keys=mark, values=mark), tokenize=False)
    for token, form in marked.items():
        if form != token and repr(form)[1:-1] in text:
            message = f"A tool or a call has the text {token}, which this chat template would make a control token."
            raise EncodeError(f"{message} Leave it out.", "messages")
    return ids


def _edited(request: EncodeRequest, keys: Callable[[str], str], values: Callable[[str], str]) -> EncodeRequest:
    def edit(value: Any) -> Any:
        if isinstance(value, dict):
            return {keys(key): edit(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(edit, value))
        return values(value) if isinstance(value, str) else value

    return request.model_copy(
        update={"messages": edit(request.messages), "template_kwargs": edit(request.template_kwargs)}
    )


def _encode_text(tokenizer: Any, text: str) -> list[int]:
    if tokenizer.is_fast:  # without offsets or transformers' wrapping, this takes half the time
        return list(tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _clients_text(request: EncodeRequest) -> str:
    return "\0".join(value for value in _clients_values(request) if isinstance(value, str))


def _clients_values(request: EncodeRequest) -> list[Any]:
    """All that a template could print, at any depth, keys included."""
    values: list[Any] = [request.messages, request.template_kwargs]
    for value in values:  # which grows
        if isinstance(value, dict):
            values += [*value, *value.values()]
        elif isinstance(value, list):
            values += value
    return values


@lru_cache(maxsize=32)
def _added_tokens(tokenizer: Any) -> re.Pattern[str]:
    longest_first = sorted(tokenizer.added_tokens_encoder, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _render(tokenizer: Any, request: EncodeRequest, **options: Any) -> Any:
    if request.template_kwargs and (taken := sorted(_reserved(tokenizer) & request.template_kwargs.keys())):
        raise EncodeError(f"chat_template_kwargs may not set {taken[0]!r}; leave it out.", "chat_template_kwargs")
    try:
        return tokenizer.apply_chat_template(
            request.messages, add_generation_prompt=True, **options, **request.template_kwargs
        )
    except Exception as error:  # a template is a program, and rejects a chat by raising anything at all
        raise EncodeError(f"The model's chat template refused these messages: {error}", "messages") from error


@lru_cache(maxsize=32)
def _reserved(tokenizer: Any) -> set[str]:
    """Names that would reach transformers as arguments, such as `chat_template`, instead of the template."""
    parameters = inspect.signature(tokenizer.apply_chat_template).parameters
    return {"self", "messages", "conversations", *parameters} - {"tools"}  # the gateway passes these itself


def _check_length(tokenizer: Any, text: str, limit: int, param: str) -> None:
    """Count piece by piece. Cuts add a few tokens, so a text near the limit is left to the exact count."""
    count = 0
    for end in range(PIECE, len(text), PIECE):
        count += len(_encode_text(tokenizer, text[end - PIECE : end]))
        if count > 1.25 * limit + 64:
            raise EncodeError(
                f"This model's maximum context length is {limit} tokens. However, the prompt has "
                f"{len(text)} characters, which is about {count * len(text) // end} tokens. Shorten it.",
                param,
                "context_length_exceeded",
            )
