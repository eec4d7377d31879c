"""What a request may hold that only its vendor's servers can use. It is left out, and either log or model is told."""

import logging
import re
from functools import lru_cache
from typing import Any

log = logging.getLogger("baton")


def hosted_tool(kind: str) -> None:
    """Log, once for each type, that such a tool or a record of its use is left out."""
    _warn_once(kind if re.fullmatch("[a-z0-9_]{1,64}", kind) else "(not shown)")


def hosted_record(record: Any, kinds: re.Pattern[str], stand_in: str) -> Any:
    """An unvalidated block or item as it came or, if it records a hosted tool's use, an empty one of another type."""
    if isinstance(record, dict) and isinstance(kind := record.get("type"), str) and kinds.fullmatch(kind):
        hosted_tool(kind)
        return {"type": stand_in}
    return record


@lru_cache(maxsize=256)
def _warn_once(kind: str) -> None:
    log.warning("Requests have a hosted tool or its item, %s. Baton runs no tools, so the model isn't shown it.", kind)


# What the model reads in place of a file in a tool's result. A refusal would end the conversation.
UNSEEN_FILE = "[The tool returned a file, which could not be shown to you.]"


def unreadable(kind: str) -> ValueError:
    """The error for a file or a sound from the user, who can send something else."""
    return ValueError(f"a part of type {kind[:64]!r} is not supported: Baton reads only text and images; leave it out")
