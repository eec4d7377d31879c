"""How a worker is let go.

A worker can't know whether another could go on with its answers, but a gateway does. So after SIGTERM a worker only
reports `draining` and refuses new work, and each gateway then tells it to hand its answers over, or to stay.
"""

from typing import Literal

from pydantic import BaseModel

ABANDON_SECONDS = 30  # a worker drops a connection, and so its sequence, after this long without a sign of its peer


class DrainRequest(BaseModel):
    """POST /drain. `hand_over` ends every stream with `moved`. `stay` makes the worker take work for a moment more."""

    action: Literal["hand_over", "stay"]
