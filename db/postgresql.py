"""What is particular to PostgreSQL: noticing a server that is gone, and cutting off a writer that has stalled."""

import contextlib
import re

import sqlalchemy as sa

from quintain.core.errors import require
from quintain.db.outages import Unavailable, Unusable

_STALL_SECONDS, _LOCK_SECONDS = 15.0, 30.0
_CONNECTION = {
    "connect_timeout": 5,
    # Left to itself, TCP waits a quarter of an hour or more for a machine that has been cut off.
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "fallback_application_name": "quintain",
}
_READ_ONLY, _LOCKED = "25006", "55P03"  # A server is read-only for a while when its standby takes over.
_REFUSED = re.compile("authentication failed|no password supplied|pg_hba.conf|does not exist")
_END_STALLED = sa.text(
    "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity"
    " WHERE datname = current_database() AND usename = current_user"
    " AND application_name = current_setting('application_name') AND backend_xid IS NOT NULL"
    " AND wait_event = 'ClientRead' AND state_change < clock_timestamp() - make_interval(secs => :seconds)"
)


class PostgreSQL:
    def __init__(self, url: sa.URL) -> None:
        require("psycopg", "postgres")
        options = {name: value for name, value in _CONNECTION.items() if name not in url.query}
        # Behind PgBouncer, the next transaction may get a connection that lacks this one's prepared statements.
        self.engine = sa.create_engine(url, connect_args={**options, "prepare_threshold": None}, pool_pre_ping=True)

    def begin(self, connection: sa.Connection) -> None:
        """The limits are the transaction's, since behind PgBouncer a session's would pass to other clients."""
        connection.exec_driver_sql(
            f"SET LOCAL idle_in_transaction_session_timeout = '{_STALL_SECONDS}s';"
            f"SET LOCAL lock_timeout = '{_LOCK_SECONDS}s'"
        )

    def failure(self, error: sa.exc.DBAPIError, message: str) -> Unavailable | None:
        state = getattr(error.orig, "sqlstate", None)
        if state == _LOCKED and self._end_stalled_writers():
            return Unavailable(f"{message}\nThe process that held it had stalled, and is cut off now. Try again.")
        if state == _READ_ONLY:
            self.engine.dispose()
        elif not (error.connection_invalidated or type(error) in (sa.exc.OperationalError, sa.exc.DatabaseError)):
            return None
        return (Unusable if _REFUSED.search(message) else Unavailable)(message)  # A refused connection has no code.

    def _end_stalled_writers(self) -> bool:
        """The server does not count a client as idle that falls silent within a batch of statements."""
        with contextlib.suppress(sa.exc.DBAPIError), self.engine.connect() as connection:
            return bool(connection.scalar(_END_STALLED, {"seconds": _STALL_SECONDS}))
        return False

    def fill_reserve(self) -> None:
        """The server's disk is its operator's care."""

    def draw_on_reserve(self) -> bool:
        return False
