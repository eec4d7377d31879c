"""How a model's context is shared between a prompt and its answer."""

from gateway.errors import ApiError, PromptTooLong, context_exceeded
from gateway.requests.params import GenerationParams

USEFUL_ROOM = 1024  # tokens; with less for its answer, an agent does better to compact its history


def least_room(context: int, max_tokens: int | None) -> int:
    """The tokens that a prompt must leave free. A limit is a ceiling: agents ask for 32,000 whatever the context."""
    return 1 if max_tokens is None else min(max_tokens, USEFUL_ROOM, max(1, context // 4))


def answer_limit(
    context: int, length: int, params: GenerationParams, *, default: int | None, strict: bool, param: str
) -> int:
    """The most tokens that may follow a prompt of `length`. With `strict`, all that were asked for must fit."""
    room, wanted = context - length, params.max_tokens
    needed = least_room(context, wanted)
    detail = f"the prompt has {length} tokens, which leaves no room for an answer. Shorten it."
    if wanted is not None and room > 0:
        detail = (
            f"you requested {length + wanted} tokens ({length} in the prompt, {wanted} for the answer). "
            f"Shorten the prompt or lower `{params.max_tokens_param}`."
        )
    if room < needed:
        raise PromptTooLong(str(context_exceeded(context, detail, param)), param, length, context - needed)
    if wanted is None:
        wanted = room if default is None else max(default, params.min_tokens)
    elif strict and wanted > room:
        raise context_exceeded(context, detail, param)
    limit = min(wanted, room)
    if params.min_tokens > limit:
        raise ApiError(f"`min_tokens` is more than the {limit} tokens that the answer may have.", "min_tokens")
    return limit
