"""The tables as they are now. A change here needs a migration, and a new sample: see tests/release/samples.py."""

from sqlalchemy import BigInteger, Column, Date, Double, Index, LargeBinary, MetaData, Table, Text

VERSION = "1"  # the last migration's
VERSION_TABLE = "baton_version"

metadata = MetaData()

usage = Table(
    "baton_usage",
    metadata,
    Column("key", Text, primary_key=True),
    Column("day", Date, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Index("baton_usage_day", "day"),
)

# The last batch of usage from each run of a gateway, so that one that is sent again counts once.
gateways = Table(
    "baton_gateways",
    metadata,
    Column("id", Text, primary_key=True),
    Column("batch", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
)

# A key's rate limits. Gateways lock its row while they decide on its requests.
buckets = Table(
    "baton_buckets",
    metadata,
    Column("key", Text, primary_key=True),
    Column("requests", Double, nullable=False),
    Column("tokens", Double, nullable=False),
    Column("at", Double, nullable=False),
)

# The part of a key's budget that a gateway's running requests may yet spend.
holds = Table(
    "baton_holds",
    metadata,
    Column("key", Text, primary_key=True),
    Column("gateway", Text, primary_key=True),
    Column("tokens", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
)

responses = Table(
    "baton_responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("response", LargeBinary, nullable=False),
    Column("earlier", LargeBinary, nullable=False),
    Column("output", LargeBinary, nullable=False),
    Index("baton_responses_key", "key", "created_at", "size"),
    Index("baton_responses_created_at", "created_at"),
)
