"""Alembic runs this file. The caller's transaction holds the whole migration."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
