"""Connections and transactions, alike on SQLite and PostgreSQL."""

import contextlib
import datetime
import functools
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import sqlalchemy as sa

from quintain.core.errors import QuintainError, redact, require
from quintain.db.schema import REVISION, metadata

_MIGRATION_LOCK = 0x5155494E
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "afs", "afp", "9p", "virtiofs"),
    *("lustre", "gpfs", "beegfs", "panfs", "wekafs", "ceph", "glusterfs", "gfs2", "ocfs2", "fuse."),
)


class Database:
    def __init__(self, url: str) -> None:
        try:
            self.url = sa.make_url(url)
        except (sa.exc.ArgumentError, ValueError):
            raise QuintainError("QUINTAIN_DB_URL is not a URL such as postgresql://user:password@host/name.") from None
        self.sqlite = self.url.get_backend_name() == "sqlite"
        if self.sqlite:
            folder = Path(self.url.database or "").resolve().parent
            folder.mkdir(parents=True, exist_ok=True)
            self.engine = sa.create_engine(self.url, connect_args={"timeout": 30, "isolation_level": None})
            sa.event.listen(self.engine, "connect", functools.partial(_set_pragmas, _on_network(folder)))
        elif self.url.get_backend_name() == "postgresql":
            require("psycopg", "postgres")
            # Behind PgBouncer, the next transaction may get a connection that lacks this one's prepared statements.
            options = {"connect_timeout": 5, "prepare_threshold": None}
            self.engine = sa.create_engine(self.url, connect_args=options, pool_pre_ping=True)
        else:
            raise QuintainError("QUINTAIN_DB_URL must name a sqlite or postgresql database.")

    @classmethod
    def open(cls, url: str) -> "Database":
        """Connect, creating the schema if there is none. A shared database is upgraded only on request."""
        database = cls(url)
        with database.read() as connection:
            found = _revision(connection)
        if found != REVISION:
            if found and found < REVISION and not database.sqlite:
                raise QuintainError(f"The database has schema {found}, not {REVISION}. Run `quintain db upgrade`.")
            if found or not (database.sqlite and database._create()):
                database.upgrade()
        return database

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
        except sa.exc.DatabaseError as error:
            if type(error) not in (sa.exc.OperationalError, sa.exc.DatabaseError):
                raise
            raise Unavailable(redact(f"Cannot use the database {self.url}: {error.orig}")) from None

    @contextlib.contextmanager
    def write(self) -> Iterator[sa.Connection]:
        with self.read() as connection:
            if self.sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")  # A deferred one loses updates or fails at once.
            yield connection
            connection.commit()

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


class Unavailable(QuintainError):
    """The database is down, locked or out of space."""


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC).replace(tzinfo=None)


def storable(text: str) -> str:
    """An error's text without passwords, and without what PostgreSQL refuses."""
    return redact(text).replace("\0", "").encode(errors="replace").decode()[-20_000:]


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def _on_network(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)  # The later hides the other.
    return bool(nearest and nearest.fstype.startswith(_NETWORK_FILE_SYSTEMS))


def _set_pragmas(on_network: bool, connection: sqlite3.Connection, _: Any) -> None:
    """A write-ahead log is coordinated through shared memory, which two machines that mount one file do not have."""
    connection.execute("PRAGMA foreign_keys=ON")
    for left in reversed(range(600)):
        try:
            connection.execute(f"PRAGMA journal_mode={'DELETE' if on_network else 'WAL'}")
            break
        except sqlite3.OperationalError as error:  # Changing the mode does not wait for other connections.
            if not left or error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            time.sleep(0.05)
    connection.execute(f"PRAGMA synchronous={'FULL' if on_network else 'NORMAL'}")
