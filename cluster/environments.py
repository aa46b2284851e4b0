"""Handing submitters' environment variables to a local cluster's workers, through the daemon's memory alone.

They may be secrets, so they are never written anywhere. Only who can read the cluster's token can connect.
"""

import contextlib
import os
import threading
from multiprocessing import AuthenticationError, connection
from typing import Any

from quintain.cluster.daemon import Daemon

_READ_AT_IMPORT = ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")
"""They say which weights a name stands for, and a worker that has imported the Hub's library cannot follow them."""


def serve(daemon: Daemon) -> None:
    """In the daemon: answer from now on."""
    listener = connection.Listener(_address(daemon), backlog=64, authkey=_token(daemon))
    kept: dict[str, dict[str, str]] = {}

    def answer() -> None:
        while True:
            with contextlib.suppress(OSError, EOFError, AuthenticationError), listener.accept() as peer:
                submission, variables = peer.recv()
                if variables is None:
                    peer.send(kept.get(submission))
                    continue
                variables = kept.get(submission, {}) | variables  # Whoever resumes adds to the submitter's.
                latest = next(reversed(kept.values()), {})
                kept[submission] = latest if latest == variables else variables  # Most are alike, and share one copy.
                peer.send([name for name in _READ_AT_IMPORT if variables.get(name) != os.environ.get(name)])

    threading.Thread(target=answer, daemon=True).start()


def hand_over(daemon: Daemon, submission: str) -> list[str]:
    """Leave this process's variables with the daemon. Returns the names of those that cannot apply."""
    variables = dict(os.environ)
    if folders := variables.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders.split(os.pathsep)))
    return _call(daemon, (submission, variables)) or []


def fetch(daemon: Daemon, submission: str) -> dict[str, str] | None:
    """None if the submitter left them with an earlier daemon, or is on another machine."""
    return _call(daemon, (submission, None))  # type: ignore[no-any-return]


def _call(daemon: Daemon, message: object) -> Any:
    try:
        with connection.Client(_address(daemon), authkey=_token(daemon)) as peer:
            peer.send(message)
            return peer.recv()
    except (OSError, EOFError, KeyError, AuthenticationError):  # It is gone, or has just been replaced.
        return None


def _address(daemon: Daemon) -> str:
    return f"{daemon.state()['scratch']}/environments"


def _token(daemon: Daemon) -> bytes:
    return (daemon.folder / "token").read_bytes()
