"""The ways in which a database cannot be used, and waiting for those that pass."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from quintain.core.errors import QuintainError

SECONDS = 600.0
"""How long an outage is waited out."""

_RETRY_SECONDS = 0.2
_log = logging.getLogger("quintain")


class Unavailable(QuintainError):
    """The database is down, locked or out of reach."""


class Unusable(Unavailable):
    """It will stay so until somebody acts, as with a wrong password or a damaged file."""


class DiskFull(Unusable):
    """A SQLite file has no room to grow."""


class Outage:
    """Tells the user of a run of failures, and ends it once it has lasted too long."""

    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = SECONDS if seconds is None else min(SECONDS, seconds)
        self.since: float | None = None

    @contextlib.contextmanager
    def tolerated(self) -> Iterator[None]:
        """Swallows a failure of the database, and pauses, so that the caller's loop can try again."""
        try:
            yield
        except Unusable:
            raise
        except Unavailable as error:
            if self.since is None:
                self.since = time.monotonic()
                _log.warning("%s\nWaiting up to %g s for it. Steps that are running go on.", error, self._seconds)
            if time.monotonic() - self.since >= self._seconds:
                raise
            time.sleep(_RETRY_SECONDS)
        else:
            if self.since is not None:
                _log.warning("The database answers again, after %.0f s.", time.monotonic() - self.since)
            self.since = None


def retrying[T](action: Callable[[], T], seconds: float | None = None) -> T:
    """Wait out an outage. The action must be safe to repeat, since a commit's answer may be all that was lost."""
    outage = Outage(seconds)
    while True:
        with outage.tolerated():
            return action()
