"""How many requests each submission has sent to each server.

Workers never reach the database, so the counts are in the artifact store. Each writer has a file of its own, which it
rewrites before a request leaves. A killed worker therefore loses none.
"""

import functools
import threading
import uuid
from collections import Counter

from quintain.db.artifacts import Artifacts

FOLDER = "requests"


def sent(artifacts: Artifacts, submission: str) -> dict[str, int]:
    """By server."""
    counts: Counter[str] = Counter()
    for record in artifacts.records(f"{FOLDER}/{submission}") if submission else ():
        count, service = record.decode().split(maxsplit=1)
        counts[service] += int(count)
    return dict(counts)


class StoredCounter:
    """A `RequestCounter`. While it is in use, no other may count for the same submission and server."""

    def __init__(self, artifacts: Artifacts, submission: str, service: str) -> None:
        self._artifacts, self.submission, self._service = artifacts, submission, service
        self._file = f"{FOLDER}/{submission}/{uuid.uuid4().hex}"
        self._own, self._lock = 0, threading.Lock()

    @functools.cached_property
    def _earlier(self) -> int:
        return sent(self._artifacts, self.submission).get(self._service, 0) - self._own

    @property
    def total(self) -> int:
        with self._lock:
            return self._earlier + self._own

    def add(self, count: int) -> None:
        with self._lock:
            self._artifacts.rewrite(self._file, f"{self._own + count:15d} {self._service}".encode())
            self._own += count
