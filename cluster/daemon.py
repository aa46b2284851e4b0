"""The background process that holds a local cluster, and the files through which others keep track of it.

It stays while it is pinned, while a client is a tenant, or while there is work. Locks mark both the holder
and its tenants, so a killed process leaves nothing stale.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36


class Daemon:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self.folder = folder
        self.pin, self.ready, self.log = folder / "pinned", folder / "ready", folder / "cluster.log"

    @contextlib.contextmanager
    def _lock(self, name: str, mode: int) -> Iterator[bool]:
        with (self.folder / name).open("a") as file:
            try:
                fcntl.flock(file, mode)
                taken = True
            except BlockingIOError:
                taken = False
            yield taken

    def alive(self) -> bool:
        with self._lock("holder.lock", fcntl.LOCK_SH | fcntl.LOCK_NB) as free:
            return not free

    def tenancy(self) -> contextlib.AbstractContextManager[bool]:
        """Keeps the holder from deciding to leave."""
        return self._lock("tenants.lock", fcntl.LOCK_SH)

    def vacancy(self) -> contextlib.AbstractContextManager[bool]:
        """True, and keeps tenants out, if there is none."""
        return self._lock("tenants.lock", fcntl.LOCK_EX | fcntl.LOCK_NB)

    def occupied(self) -> bool:
        """Whether there is a tenant. The holder's own moment of `vacancy` does not count as one."""
        with self.vacancy() as vacant, self._lock("tenants.lock", fcntl.LOCK_SH | fcntl.LOCK_NB) as shared:
            return not vacant and shared

    def launch(self, command: list[str], environment: dict[str, str]) -> "subprocess.Popen[bytes] | None":
        """Start the holder unless one is alive. It inherits the lock, so there is no moment without one."""
        with self._lock("launch.lock", fcntl.LOCK_EX), (self.folder / "holder.lock").open("a") as lock:
            if self.alive():
                return None
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.sweep()
            with self.log.open("w") as log:
                return subprocess.Popen(
                    command,
                    env=environment,
                    cwd=self.folder,
                    stdin=lock,  # Popen closes other descriptors; `move_in` moves this one aside.
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    @staticmethod
    def move_in() -> None:
        """In the holder: keep the lock out of its children's reach, and adopt their orphans so as to reap them."""
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def record(self, scratch: str) -> None:
        """In the holder: note its processes and scratch folder, for whoever has to clean up."""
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

    def sweep(self) -> None:
        """End what the last holder started. A process counts only if its id and start time both match."""
        state = self.state()
        doomed = set()
        for pid, started in state.get("processes", []):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if abs(process.create_time() - started) < 1:
                    doomed |= {process, *process.children(recursive=True)}
        doomed.discard(psutil.Process())
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if state.get("pid") == os.getpid():
            psutil.wait_procs(list(doomed), timeout=5)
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
