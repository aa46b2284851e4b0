"""What is particular to SQLite: its journal, its one write lock, and the disk that it lies on."""

import contextlib
import errno
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import psutil
import sqlalchemy as sa

from quintain.db.outages import DiskFull, Unavailable, Unusable

_LOCK_SECONDS, _FIRST_WAIT_SECONDS = 30, 2
_RESERVE_BYTES, _PIECE_BYTES = 2**22, 2**18
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_LASTING = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_ERROR)
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "afs", "afp", "9p", "virtiofs"),
    *("lustre", "gpfs", "beegfs", "panfs", "wekafs", "ceph", "glusterfs", "gfs2", "ocfs2", "fuse."),
)


class SQLite:
    def __init__(self, url: sa.URL) -> None:
        self._path = Path(url.database or "").resolve()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._reserve = Path(f"{self._path}-reserve")
        self._on_network = _on_network(self._path.parent)
        self.engine = sa.create_engine(url, connect_args={"timeout": _LOCK_SECONDS, "isolation_level": None})
        sa.event.listen(self.engine, "connect", self._set_pragmas)

    def _set_pragmas(self, connection: sqlite3.Connection, _: Any) -> None:
        """A write-ahead log is coordinated through shared memory, which two machines that mount one file lack."""
        connection.execute("PRAGMA foreign_keys=ON")
        for left in reversed(range(600)):
            try:
                connection.execute(f"PRAGMA journal_mode={'DELETE' if self._on_network else 'WAL'}")
                break
            except sqlite3.OperationalError as error:  # Changing the mode does not wait for other connections.
                if not left or error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                time.sleep(0.05)
        connection.execute(f"PRAGMA synchronous={'FULL' if self._on_network else 'NORMAL'}")

    def begin(self, connection: sa.Connection) -> None:
        """Take the write lock at once. A deferred transaction loses updates, or fails without waiting."""
        driver = cast(sqlite3.Connection, connection.connection.driver_connection)
        driver.execute(f"PRAGMA busy_timeout={_FIRST_WAIT_SECONDS * 1000:.0f}")
        with contextlib.suppress(sqlite3.DatabaseError):  # Any error but a busy lock recurs below.
            driver.execute("BEGIN IMMEDIATE")
        driver.execute(f"PRAGMA busy_timeout={_LOCK_SECONDS * 1000}")
        if driver.in_transaction:
            connection.begin()
        else:
            with self._suspended_users_running():
                connection.exec_driver_sql("BEGIN IMMEDIATE")

    @contextlib.contextmanager
    def _suspended_users_running(self) -> Iterator[None]:
        """Let the stopped processes that have the file open run meanwhile, so that one can finish its commit.

        Only its holder can give up the lock, and killing that could cost a user their notebook.
        """
        resumed = []
        for process in self._other_users(only_stopped=True):
            with contextlib.suppress(psutil.Error):
                process.resume()
                resumed.append(process)
        try:
            yield
        finally:
            for process in resumed:
                with contextlib.suppress(psutil.Error):
                    process.suspend()

    def _other_users(self, only_stopped: bool = False) -> list[psutil.Process]:
        """The other processes that have the file open."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                wanted = process.pid != os.getpid() and (not only_stopped or process.status() == psutil.STATUS_STOPPED)
                if wanted and any(file.path == str(self._path) for file in process.open_files()):
                    found.append(process)
        return found

    def failure(self, error: sa.exc.DBAPIError, message: str) -> Unavailable | None:
        if type(error) not in (sa.exc.OperationalError, sa.exc.DatabaseError):
            return None
        code = getattr(error.orig, "sqlite_errorcode", 0) % 256
        # A quota, and no room for the log's index, are both reported as plain I/O errors.
        if code == sqlite3.SQLITE_FULL or (code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) and self._no_room()):
            return self._disk_full()
        if code == sqlite3.SQLITE_BUSY and (users := self._other_users()):
            message += f"\nIt is open in these processes: {', '.join(str(process.pid) for process in users)}."
        return (Unusable if code in _LASTING else Unavailable)(message)

    def fill_reserve(self) -> None:
        try:
            if (missing := _RESERVE_BYTES - self._reserved()) > 0:
                piece = os.urandom(_PIECE_BYTES)  # A file system may compress zeros away.
                with self._reserve.open("ab") as file:
                    file.write((piece * (_RESERVE_BYTES // _PIECE_BYTES))[:missing])
        except OSError as error:  # Whoever may not write here is told so by the database.
            if error.errno in _NO_ROOM:
                raise self._disk_full() from None

    def draw_on_reserve(self) -> bool:
        if reserved := self._reserved():
            os.truncate(self._reserve, max(0, reserved - _PIECE_BYTES))
        return bool(reserved)

    def _reserved(self) -> int:
        return self._reserve.stat().st_size if self._reserve.exists() else 0

    def _no_room(self) -> bool:
        try:
            with tempfile.TemporaryFile(dir=self._path.parent) as file:
                file.write(os.urandom(_PIECE_BYTES))
        except OSError as error:
            return error.errno in _NO_ROOM
        return False

    def _disk_full(self) -> DiskFull:
        return DiskFull(f"The disk that holds {self._path} is full. Free some space.")


def _on_network(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)  # The later hides the other.
    return bool(nearest and nearest.fstype.startswith(_NETWORK_FILE_SYSTEMS))
