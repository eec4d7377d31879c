"""Usage, limits and stored responses."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Date, Double, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    counts = dict.fromkeys(("requests", "prompt_tokens", "cached_tokens", "completion_tokens"), BigInteger)
    _create("baton_usage", {"key": Text, "day": Date, "model": Text}, **counts)
    op.create_index("baton_usage_day", "baton_usage", ["day"])
    _create("baton_gateways", {"id": Text}, batch=BigInteger, at=Double)
    _create("baton_buckets", {"key": Text}, requests=Double, tokens=Double, at=Double)
    _create("baton_holds", {"key": Text, "gateway": Text}, tokens=BigInteger, at=Double)
    contents = dict.fromkeys(("response", "earlier", "output"), LargeBinary)
    _create("baton_responses", {"id": Text}, key=Text, created_at=Double, size=BigInteger, **contents)
    op.create_index("baton_responses_key", "baton_responses", ["key", "created_at", "size"])
    op.create_index("baton_responses_created_at", "baton_responses", ["created_at"])


def _create(table: str, primary: dict[str, Any], **others: Any) -> None:
    columns = (primary | others).items()
    op.create_table(table, *(Column(name, kind, primary_key=name in primary, nullable=False) for name, kind in columns))
