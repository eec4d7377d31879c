"""Alembic runs this, on the connection and in the transaction that `gateway.database.engine` gives it."""

from alembic import context

from gateway.database.tables import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE, transactional_ddl=True)
context.run_migrations()
