"""Text to ids. The gateway runs this itself, unless the tokenizer exists only as Python code in the worker."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel, Field

from workers.common.fair_pool import FairPool, current_tenant

PIECE = 16384  # characters that are cheap to tokenise; while it works, a tokenizer takes some 500 bytes a token

# A key's long prompts take turns, which bounds the tokenizer's memory, and short ones don't queue behind them.
_LONG = FairPool(1, "tokenize-long")
_SHORT = FairPool(2, "tokenize")

_patterns: WeakKeyDictionary[Any, re.Pattern[str]] = WeakKeyDictionary()  # weak, so that a reload frees a tokenizer


class EncodeRequest(BaseModel):
    """A text, or a chat to put through the template. It is also the body of POST /encode, whose reply is the ids."""

    text: str = ""
    messages: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = {}
    max_context: int | None = None  # a prompt that is far longer is refused without being tokenised whole
    tenant: str = Field(default_factory=lambda: current_tenant.get())  # whose turn it takes at a worker


class EncodeError(Exception):
    """A request that can't be encoded, with the field to blame and OpenAI's code."""

    def __init__(self, message: str, param: str, code: str | None = None, tokens: int | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.tokens = tokens  # about how many a prompt has that is too long


def size(request: EncodeRequest) -> int:
    """About how many characters the client gave a template to print."""
    return len(request.text) + sum(len(value) if isinstance(value, str) else 8 for value in _clients_values(request))


async def encode_in_turn(tokenizer: Any, request: EncodeRequest) -> list[int]:
    """`encode`, off the event loop."""
    return await (_LONG if size(request) > PIECE else _SHORT).run(encode, tokenizer, request)


def encode(tokenizer: Any, request: EncodeRequest) -> list[int]:
    """The ids, with no BOS added: a chat's comes from its template, and a text's from `TokenizerInfo.prefix_ids`."""
    if _prefill(request).isspace():
        return _encode_blank_prefill(tokenizer, request)
    text = request.text if request.messages is None else _render(tokenizer, request, tokenize=False)
    if request.max_context:
        _check_length(tokenizer, text, request.max_context, "prompt" if request.messages is None else "messages")
    if request.messages is None or not _added_tokens(tokenizer).search(_clients_text(request)):
        return _encode_text(tokenizer, text + _trimmed(request, text))
    # The slower way, in which "<|im_end|>" in a message stays text.
    return _encode_sanitised(tokenizer, request) + _encode_text(tokenizer, _trimmed(request, text))


def _prefill(request: EncodeRequest) -> str:
    continues = request.template_kwargs.get("continue_final_message")
    return str(request.messages[-1].get("content") or "") if request.messages and continues else ""


def _encode_blank_prefill(tokenizer: Any, request: EncodeRequest) -> list[int]:
    """A template that trims a prefill of only white space would take its own white space before it too."""

    def begun_with(content: str) -> EncodeRequest:
        *earlier, last = request.messages or []
        return request.model_copy(update={"messages": [*earlier, last | {"content": content}]})

    ids = encode(tokenizer, begun_with(""))
    short, whole = (_render(tokenizer, begun_with(content), tokenize=False) for content in ("", "A"))
    tail = whole[len(short) : -1] + _prefill(request)
    if request.max_context:
        _check_length(tokenizer, tail, request.max_context, "messages")
    return ids + _encode_text(tokenizer, tail)


def _trimmed(request: EncodeRequest, text: str) -> str:
    """The white space that a template has cut from the end of a message that is to be continued."""
    content = _prefill(request)
    tail = content[len(content.rstrip()) :]
    return "" if text.endswith(tail) else tail


def _encode_sanitised(tokenizer: Any, request: EncodeRequest) -> list[int]:
    """A chat's ids, with the control tokens in a client's strings as text. transformers' own way has two gaps."""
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


def _added_tokens(tokenizer: Any) -> re.Pattern[str]:
    if tokenizer not in _patterns:
        longest_first = sorted(tokenizer.added_tokens_encoder, key=len, reverse=True)
        _patterns[tokenizer] = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
    return _patterns[tokenizer]


def _render(tokenizer: Any, request: EncodeRequest, **options: Any) -> Any:
    if request.template_kwargs and (taken := sorted(_reserved(tokenizer) & request.template_kwargs.keys())):
        raise EncodeError(f"chat_template_kwargs may not set {taken[0]!r}; leave it out.", "chat_template_kwargs")
    begins_turn = not request.template_kwargs.get("continue_final_message")
    try:
        return tokenizer.apply_chat_template(
            request.messages, add_generation_prompt=begins_turn, **options, **request.template_kwargs
        )
    except Exception as error:  # a template is a program, and rejects a chat by raising anything at all
        raise EncodeError(f"The model's chat template refused these messages: {error}", "messages") from error


def _reserved(tokenizer: Any) -> set[str]:
    """Names that would reach transformers as arguments, such as `chat_template`, instead of the template."""
    parameters = inspect.signature(tokenizer.apply_chat_template).parameters
    passed_by_gateway = {"tools", "continue_final_message"}
    return {"self", "messages", "conversations", *parameters} - passed_by_gateway


def _check_length(tokenizer: Any, text: str, limit: int, param: str) -> None:
    """Refuse a text that is far too long, piece by piece. Cuts add tokens, so one near the limit is let through."""
    count = 0
    for end in range(PIECE, len(text), PIECE):
        count += len(_encode_text(tokenizer, text[end - PIECE : end]))
        if count > 1.25 * limit + 64:
            tokens = count * len(text) // end
            raise EncodeError(
                f"This model's maximum context length is {limit} tokens. However, the prompt has "
                f"{len(text)} characters, which is about {tokens} tokens. Shorten it.",
                param,
                "context_length_exceeded",
                tokens,
            )
