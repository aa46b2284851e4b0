"""Following a campaign to its end, through outages of the database."""

import time
from collections.abc import Callable, Iterator

from quintain.core.errors import QuintainError
from quintain.db import campaigns, leases
from quintain.db.campaigns import Status
from quintain.db.database import Database
from quintain.db.outages import Outage, Unavailable, retrying
from quintain.db.schema import ACTIVE

_UNSUPERVISED_SECONDS = 60.0


def follow(
    database: Database, status: Status, tick: Callable[[Status], None], timeout: float | None = None
) -> Iterator[Status]:
    """A campaign's status, again and again, with a call of `tick` in between. In an outage it is the last known."""
    campaign, outage = status["id"], Outage()
    start = supervised = time.monotonic()
    while status["state"] in ACTIVE:
        if status["supervised"] or outage.since is not None:
            supervised = time.monotonic()
        if time.monotonic() - supervised > _UNSUPERVISED_SECONDS:
            raise QuintainError(f"Nothing is running {campaign}. Continue it with `quintain resume {campaign}`.")
        if timeout is not None and time.monotonic() - start > timeout:
            raise TimeoutError(f"{campaign} is still {status['state']} after {timeout:g} s.")
        yield status
        try:
            with outage.tolerated():
                if not status["supervised"]:
                    database.fill_reserve()  # On a full disk a supervisor cannot renew its lease, nor say so.
                tick(status)
                if not (found := campaigns.statuses(database, campaign)):
                    raise QuintainError(f"{campaign} has been deleted.")
                [status] = found
        except Unavailable as error:
            raise type(error)(f"{error}\n{what_becomes_of(campaign, status['queue'])}") from None
    yield status


def reaching[T](campaign: str, read: Callable[[], T], timeout: float | None = None) -> T:
    """Read something of a campaign, waiting out an outage."""
    try:
        return retrying(read, timeout)
    except Unavailable as error:
        raise type(error)(f"{error}\n{what_becomes_of(campaign)}") from None


def what_becomes_of(campaign: str, queue: str = leases.CLUSTER) -> str:
    """What to tell a user whose command has lost the database."""
    if queue == leases.CLUSTER:
        return (
            f"On its cluster, the campaign {campaign} goes on without this command. "
            f"Once the database is back, `quintain wait {campaign}` follows it."
        )
    return f"What {campaign} has recorded is kept. `quintain resume {campaign}` continues it."
