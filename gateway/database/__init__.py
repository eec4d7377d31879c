"""What the gateway stores, in SQLite or PostgreSQL. Only `client` and `rows` can be imported without SQLAlchemy."""
