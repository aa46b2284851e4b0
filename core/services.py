"""Models that answer over a network, where every request is counted."""

from typing import Protocol

from quintain.core.errors import QuintainError
from quintain.core.spec import Spec


class Service(Spec):
    """A server. One step at a time uses it, so that the pace and the count which a step keeps hold for all."""

    name: str
    cap: int | None
    """The most requests that one submission may send."""
    retries: int


class Refused(QuintainError):
    """A server is there, but does not take what it was sent."""


class RequestCounter(Protocol):
    """The requests that one submission has sent to one server, from planning on. A crash loses none."""

    submission: str

    @property
    def total(self) -> int: ...

    def add(self, count: int) -> None:
        """Count requests before they leave, or take back one that could not."""
