"""Refuses tokens that a model has no embedding for. A tokenizer may know more of them than its model does."""

import json
from collections.abc import Collection

from gateway.errors import ApiError
from gateway.fleet.fleet import ServedModel


def check_ids(model: ServedModel, ids: Collection[int], param: str, name: str | None = None) -> None:
    """`name` is where the request has them, like "input[3]", if that is more than the field `param`."""
    size, pieces = model.handshake.vocab_size, model.tokenizer.vocabulary.pieces
    if not ids or 0 <= min(ids) <= max(ids) < size:
        return
    bad = next(index for index in ids if not 0 <= index < size)
    found = f"`{name or param}` has the token id {bad}"
    if not (0 <= bad < len(pieces) and pieces[bad]):
        raise ApiError(f"{found}, but this model's ids are 0 to {size - 1}.", param)
    text = pieces[bad].decode(errors="replace")
    token = json.dumps(text.strip() or text, ensure_ascii=False)  # WordPiece decodes a space before each
    raise ApiError(
        f"{found}, {token}, which the tokenizer knows but the model has no embedding for: its ids are 0 to {size - 1}. "
        "Remove that token, or serve the model with a tokenizer that fits it.",
        param,
    )
