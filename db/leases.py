"""Leases: one owner at a time, with an epoch that shuts out an owner who was replaced."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from quintain.core.work import Json
from quintain.db.database import Database
from quintain.db.outages import Unavailable
from quintain.db.schema import leases

SECONDS = 10.0
CLUSTER = "cluster"
"""The lease of the supervisor that serves submitted campaigns."""
PINNED = "pinned"
"""Never held. Its owner is the local cluster that `cluster up` last started."""


class LeaseLost(Exception):
    """Another process holds the lease now."""


@dataclass(frozen=True)
class Lease:
    database: Database
    name: str
    epoch: int

    @classmethod
    def take(cls, database: Database, name: str, owner: str) -> "Lease | None":
        """Take a lease that is free, has run out, or belonged to an earlier life of this owner."""
        with database.write() as connection:
            connection.execute(database.insert_new(leases).values(name=name, owner=owner, epoch=0, expires=0))
            epoch = connection.scalar(
                leases.update()
                .where(leases.c.name == name, (leases.c.owner == owner) | (leases.c.expires < database.clock))
                .values(owner=owner, epoch=leases.c.epoch + 1, expires=database.clock + SECONDS, report=None)
                .returning(leases.c.epoch)
            )
        return None if epoch is None else cls(database, name, epoch)

    @classmethod
    def wait_for(
        cls,
        database: Database,
        name: str,
        owner: str,
        stop: threading.Event,
        allowed: Callable[[], bool] = lambda: True,
    ) -> "Lease | None":
        """Take a lease as soon as that is possible and allowed, unless told to stop first."""
        pause, outage = 0.0, False
        while not stop.wait(pause):
            pause = 0.5
            try:
                if outage:  # Its holder could not renew it either, and has steps running, so it gets the first chance.
                    holder(database, name)
                    pause, outage = SECONDS, False
                elif allowed() and (lease := cls.take(database, name, owner)):
                    return lease
            except Unavailable:
                outage = True
        return None

    @contextlib.contextmanager
    def write(self, report: Json | None = None) -> Iterator[sa.Connection]:
        """A transaction that renews the lease, and commits only if it is still ours."""
        with self.database.write() as connection:
            renewal = self._update().values(expires=self.database.clock + SECONDS)
            if not connection.execute(renewal if report is None else renewal.values(report=report)).rowcount:
                raise LeaseLost(self.name)
            yield connection

    def release(self) -> None:
        """In an outage it is left to run out."""
        with contextlib.suppress(Unavailable), self.database.write() as connection:
            connection.execute(self._update().values(expires=0))

    def _update(self) -> sa.Update:
        return leases.update().where(leases.c.name == self.name, leases.c.epoch == self.epoch)


def holder(database: Database, name: str) -> Json | None:
    """The `owner` and latest `report` of a lease, unless it has run out."""
    live = sa.select(leases.c.owner, leases.c.report).where(leases.c.name == name, leases.c.expires > database.clock)
    with database.read() as connection:
        row = connection.execute(live).mappings().first()
    return dict(row) if row else None


def last_holder(database: Database, name: str) -> Json | None:
    """The `owner` who took a lease last, and whether it was `released` rather than left to run out."""
    query = sa.select(leases.c.owner, (leases.c.expires == 0).label("released")).where(leases.c.name == name)
    with database.read() as connection:
        row = connection.execute(query).mappings().first()
    return dict(row) if row else None
