"""Text to ids. The gateway runs this itself, unless the tokenizer exists only as Python code in the worker."""

import inspect
from typing import Any

from workers.protocol.messages import EncodeRequest


class EncodeError(Exception):
    """The request is at fault. Carries a message and the field to blame."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.param = param


def encode(tokenizer: Any, request: EncodeRequest) -> list[int]:
    """No BOS is added here: a chat's comes from its template, and a text's from `TokenizerInfo.prefix_ids`."""
    if request.messages is None:
        return list(tokenizer.encode(request.text, add_special_tokens=False, verbose=False))
    if request.template_kwargs and (taken := sorted(_reserved(tokenizer) & request.template_kwargs.keys())):
        raise EncodeError(f"chat_template_kwargs may not set {taken[0]!r}; leave it out.", "chat_template_kwargs")
    try:
        ids = tokenizer.apply_chat_template(
            request.messages,
            add_generation_prompt=True,
            sanitize_control_tokens=True,  # "<|im_end|>" in a message stays text
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
            **request.template_kwargs,
        )
    except Exception as error:  # a template is a program, and rejects a chat by raising anything at all
        raise EncodeError(f"The model's chat template refused these messages: {error}", "messages") from error
    return list(ids)


def _reserved(tokenizer: Any) -> set[str]:
    """Names that would reach transformers as arguments, such as `chat_template`, instead of the template."""
    return {"self", "messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
