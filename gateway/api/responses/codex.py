"""Has Codex compact a history that no longer fits.

No error does that: on `context_length_exceeded` it gives up, and it reads no model's size from a provider like Baton.
It compacts only after a response that leaves the turn open, and whose `total_tokens` passes the size that it assumes.
"""

import orjson

from gateway.api.replies import Json
from gateway.api.responses.items import ConversationItem
from gateway.api.responses.request import ResponseRequest

NOTE = "[Baton: the model's context is full, so the history must be compacted.]"
FULL = 1 << 24  # more than any context; Codex shows input and output tokens as spent, and not this


def can_compact(body: ResponseRequest) -> bool:
    """Whether this is a turn of Codex's that compacting would shorten.

    Its request for the summary must get the error, on which it drops the oldest item and asks again.
    """
    # Compacting leaves nothing that the model wrote, and the note is still there only if Codex didn't compact.
    written = [item for item in body.input if item.role == "assistant" or item.call_id]
    return bool(written) and not _is_note(written[-1]) and _request_kind(body) == "turn"


def full_response(request_id: str) -> Json:
    """The fields of the response that makes it compact."""
    part = {"type": "output_text", "text": NOTE, "annotations": [], "logprobs": []}
    note = {"id": f"msg_{request_id}_0", "status": "completed", "type": "message", "role": "assistant"}
    usage = {"input_tokens": 0, "output_tokens": 0, "total_tokens": FULL}
    output = [note | {"content": [part]}]
    return {"status": "completed", "store": False, "end_turn": False, "output": output, "usage": usage}


def _is_note(item: ConversationItem) -> bool:
    return [part.text for part in item.content or ()] == [NOTE]


def _request_kind(body: ResponseRequest) -> object:
    try:
        return orjson.loads(body.client_metadata["x-codex-turn-metadata"])["request_kind"]
    except (TypeError, KeyError, orjson.JSONDecodeError):
        return None
