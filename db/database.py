"""Connections and transactions, alike on SQLite and PostgreSQL."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from quintain.core.errors import QuintainError, redact
from quintain.db.outages import DiskFull
from quintain.db.postgresql import PostgreSQL
from quintain.db.schema import REVISION, metadata
from quintain.db.sqlite import SQLite

_MIGRATION_LOCK = 0x5155494E


class Database:
    def __init__(self, url: str) -> None:
        try:
            self.url = sa.make_url(url)
        except (sa.exc.ArgumentError, ValueError):
            raise QuintainError("QUINTAIN_DB_URL is not a URL such as postgresql://user:password@host/name.") from None
        if self.url.get_backend_name() not in ("sqlite", "postgresql"):
            raise QuintainError("QUINTAIN_DB_URL must name a sqlite or postgresql database.")
        self.sqlite = self.url.get_backend_name() == "sqlite"
        self._backend = SQLite(self.url) if self.sqlite else PostgreSQL(self.url)
        self.engine = self._backend.engine

    @classmethod
    def open(cls, url: str) -> "Database":
        """Connect, creating the schema if there is none. A shared database is upgraded only on request."""
        database = cls(url)
        found = database.using_reserve(database._revision)  # Even a reader of SQLite needs some room.
        if found != REVISION:
            if found and found < REVISION and not database.sqlite:
                raise QuintainError(f"The database has schema {found}, not {REVISION}. Run `quintain db upgrade`.")
            if found or not (database.sqlite and database._create()):
                database.upgrade()
        return database

    def _revision(self) -> str | None:
        with self.read() as connection:
            return _revision(connection)

    def _create(self) -> bool:
        """Make an empty database what the migrations would make it, in a tenth of their time."""
        with self.write() as connection:
            if sa.inspect(connection).get_table_names():
                return False
            metadata.create_all(connection, checkfirst=False)
            version = sa.Table(
                "alembic_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
            )
            version.create(connection)
            connection.execute(version.insert().values(version_num=REVISION))
        return True

    def upgrade(self) -> str | None:
        """Migrate to this release's schema, safely beside others doing the same. Returns the one it had."""
        from alembic import command, config

        with self.read() as connection:
            if self.sqlite:
                # Rebuilding a table with foreign keys on would delete its children.
                connection.exec_driver_sql("PRAGMA foreign_keys=OFF")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            try:
                found = _revision(connection)
                if found and found > REVISION:
                    raise QuintainError(
                        f"The database has schema {found}, newer than this release's {REVISION}. Upgrade Quintain."
                    )
                settings = config.Config(attributes={"connection": connection})
                settings.set_main_option(
                    "script_location", str(Path(__file__).parent / "migrations").replace("%", "%%")
                )
                command.upgrade(settings, "head")
                connection.commit()
            finally:
                connection.invalidate()  # Its pragmas must not return to the pool.
        return found

    @contextlib.contextmanager
    def read(self) -> Iterator[sa.Connection]:
        try:
            with self.engine.connect() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            if failure := self._backend.failure(error, redact(f"Cannot use the database {self.url}: {error.orig}")):
                raise failure from None
            raise

    @contextlib.contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """A transaction. A process that stalls within one holds up others for seconds, never for good."""
        with self.read() as connection:
            self._backend.begin(connection)
            yield connection
            connection.commit()

    def fill_reserve(self) -> None:
        """Set disk space aside for `using_reserve`, or raise `DiskFull`."""
        self._backend.fill_reserve()

    def using_reserve[T](self, action: Callable[[], T]) -> T:
        """Do what must work on a full disk, such as ending a campaign, with as much of the reserve as it takes."""
        while True:
            try:
                return action()
            except DiskFull:
                if not self._backend.draw_on_reserve():
                    raise

    @property
    def clock(self) -> sa.ColumnElement[float]:
        """Seconds since 1970 by the database, so that the machines' clocks need not agree."""
        sql = "(julianday('now') - 2440587.5) * 86400" if self.sqlite else "date_part('epoch', clock_timestamp())"
        return sa.literal_column(f"({sql})", sa.Double)

    def insert_new(self, table: sa.Table) -> Any:
        """An insert that leaves a row alone if it is already there."""
        if self.sqlite:
            return sa.insert(table).prefix_with("OR IGNORE")
        from sqlalchemy.dialects import postgresql

        return postgresql.insert(table).on_conflict_do_nothing()


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC).replace(tzinfo=None)


def storable(text: str) -> str:
    """An error's text without passwords, and without what PostgreSQL refuses."""
    return redact(text).replace("\0", "").encode(errors="replace").decode()[-20_000:]


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
