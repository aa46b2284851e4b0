"""Campaign files, the planner, the supervisor, the Python client and the command line."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quintain.jobs.client import Client, Handle

__all__ = ["Client", "Handle"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `quintain --help` and Ray's workers do not pay for SQLAlchemy.
    if name in __all__:
        from quintain.jobs import client

        return getattr(client, name)
    raise AttributeError(name)
