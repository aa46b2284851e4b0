"""The background process that holds a local cluster, and the files through which others keep track of it.

It stays while it is pinned, while a client holds the client lock, or while there is work. Locks mark both the daemon
and its clients, so a killed process leaves nothing stale.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import pwd
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from quintain.core.errors import QuintainError

_PR_SET_CHILD_SUBREAPER = 36
_DAEMON_LOCK, _CLIENT_LOCK = "holder.lock", "tenants.lock"  # A running 0.2.0 cluster holds these files.


class Daemon:
    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            os.scandir(folder).close()
        except PermissionError:
            raise QuintainError(_not_ours(folder)) from None
        self.folder = folder
        self.pin, self.ready, self.log = folder / "pinned", folder / "ready", folder / "cluster.log"

    @contextlib.contextmanager
    def _lock(self, name: str, mode: int) -> Iterator[bool]:
        with (self.folder / name).open("a+") as file:  # NFSv4 grants a shared lock only to a reader.
            try:
                fcntl.flock(file, mode)
                taken = True
            except BlockingIOError:
                taken = False
            yield taken

    def alive(self) -> bool:
        with self._lock(_DAEMON_LOCK, fcntl.LOCK_SH | fcntl.LOCK_NB) as free:
            return not free

    def client_lock(self) -> contextlib.AbstractContextManager[bool]:
        """Keeps the daemon from deciding to leave."""
        return self._lock(_CLIENT_LOCK, fcntl.LOCK_SH)

    def exclude_clients(self) -> contextlib.AbstractContextManager[bool]:
        """True, and keeps clients out, if there is none."""
        return self._lock(_CLIENT_LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def has_clients(self) -> bool:
        """Whether there is a client. The daemon's own moment of `exclude_clients` does not count as one."""
        with self.exclude_clients() as none, self._lock(_CLIENT_LOCK, fcntl.LOCK_SH | fcntl.LOCK_NB) as shared:
            return not none and shared

    def launch(self, command: list[str], environment: dict[str, str]) -> "subprocess.Popen[bytes] | None":
        """Start the daemon unless one is alive. It inherits the lock, so there is no moment without one."""
        with self._lock("launch.lock", fcntl.LOCK_EX), (self.folder / _DAEMON_LOCK).open("a+") as lock:
            if self.alive():
                return None
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.clean_up()
            self.log.unlink(missing_ok=True)
            with self.log.open("a") as log:
                return subprocess.Popen(
                    command,
                    env=environment,
                    cwd=self.folder,
                    stdin=lock,  # Popen closes other descriptors; `detach` moves this one aside.
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    @staticmethod
    def detach() -> None:
        """In the daemon: keep the lock out of its children's reach, and adopt their orphans so as to reap them."""
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def record(self, scratch: str) -> None:
        """In the daemon: note its processes and scratch folder, for whoever has to clean up."""
        me = psutil.Process()
        known = {}
        for process in [me, *me.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                known[process.pid] = process.create_time()
        draft = self.folder / "state.part"
        draft.write_text(json.dumps({"pid": me.pid, "scratch": scratch, "processes": list(known.items())}))
        draft.replace(self.folder / "state.json")

    def state(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / "state.json").read_text()))
        except FileNotFoundError:
            return {}

    def clean_up(self) -> None:
        """End what the last daemon started. A process counts only if its id and start time both match."""
        state = self.state()
        leftover = set()
        for pid, started in state.get("processes", []):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if abs(process.create_time() - started) < 1:
                    leftover |= {process, *process.children(recursive=True)}
        leftover.discard(psutil.Process())
        for process in leftover:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if state.get("pid") == os.getpid():
            psutil.wait_procs(list(leftover), timeout=5)
        if state:
            shutil.rmtree(state["scratch"], ignore_errors=True)
        for path in (self.ready, self.folder / "state.json"):
            path.unlink(missing_ok=True)

    def wait_gone(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.alive():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True


def _not_ours(folder: Path) -> str:
    """Whoever can use a local cluster runs code with its owner's rights, so its folder is never shared."""
    closed = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    owner = str(closed.stat().st_uid)
    with contextlib.suppress(KeyError):
        owner = pwd.getpwuid(int(owner)).pw_name
    return (
        f"{closed} belongs to the Unix user {owner}, and only one user can run campaigns in a workspace. "
        "Set QUINTAIN_HOME to a folder of your own. To share results, share QUINTAIN_DB_URL and QUINTAIN_ARTIFACTS."
    )
