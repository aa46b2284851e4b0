"""Runs migrations in the locked transaction that `Database.upgrade` hands over."""

from alembic import context

from quintain.db.schema import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    transactional_ddl=True,
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
