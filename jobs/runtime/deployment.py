"""A client's view of the cluster: making sure that a supervisor is there, and ending it."""

import contextlib
import functools
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from quintain.cluster.daemon import Daemon
from quintain.core.errors import QuintainError, redact
from quintain.core.work import Json
from quintain.db import campaigns, leases, mirror
from quintain.db.database import Database
from quintain.db.outages import Unavailable
from quintain.jobs.settings import Settings

_SERVICE = [sys.executable, "-c", "from quintain.jobs.runtime.service import main; main()"]
_START_SECONDS = 180.0
_LAUNCHES = 3
_RENEWAL_SECONDS = 6.0
"""After an outage, a live supervisor renews its lease within this time."""
_LOCAL = "local:"


def daemon_of(settings: Settings) -> Daemon:
    return Daemon(settings.home / "cluster" / settings.store_id)


def local_owner(settings: Settings) -> str:
    return f"{_LOCAL}{socket.gethostname()}:{settings.home}"


def has_work(database: Database) -> bool:
    return any(row["queue"] == leases.CLUSTER for row in campaigns.statuses(database, active=True))


def keeper(settings: Settings, database: Database) -> str | None:
    """The other cluster to which the queue belongs, if any. This workspace's local cluster must then leave it alone.

    A local cluster that only came and went with somebody's runs has no claim once they have ended.
    """
    if database.sqlite and Path(database.url.database or "").parent == settings.home:
        return None
    last, pinned = (leases.last_holder(database, name) for name in (leases.CLUSTER, leases.PINNED))
    if not last or (owner := str(last["owner"])) == local_owner(settings):
        return None
    kept = not owner.startswith(_LOCAL) or (pinned and pinned["owner"] == owner) or has_work(database)
    return owner if kept else None


class Deployment:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings, self.database = settings, database
        self._child: subprocess.Popen[bytes] | None = None
        self._launches = 0
        self._missing_since: float | None = None
        self._attached = False

    @functools.cached_property
    def daemon(self) -> Daemon:
        """Only who runs something needs it, so others may read a workspace that is not theirs."""
        return daemon_of(self.settings)

    def supervisor(self) -> Json | None:
        """The live supervisor's owner and report. A lease may outlive a killed local cluster by some seconds."""
        found = leases.holder(self.database, leases.CLUSTER)
        if found and found["owner"] == local_owner(self.settings) and not self.daemon.alive():
            return None
        return found if found and found["report"] else None

    def absent(self) -> bool:
        """Whether running anything would mean starting a local cluster."""
        return not (self.settings.ray_address or self.daemon.alive() or self.supervisor())

    def is_local(self) -> bool:
        """Whether the supervisor is on this machine, and so sees its files."""
        return bool((found := self.supervisor()) and found["owner"] == local_owner(self.settings))

    def hand_over_environment(self, submission: str) -> None:
        """Have this process's environment variables apply to a submission, if the cluster is this machine's."""
        from quintain.cluster import environments

        if self.daemon.alive() and (names := environments.hand_over(self.daemon, submission)):
            raise QuintainError(
                f"The local cluster started with another value of {names[0]}, and cannot follow a change of it. "
                "Restart it with `quintain cluster down` and `quintain cluster up`."
            )

    def ensure(self) -> Json | None:
        """The supervisor, or None while one is starting. Call it again and again while waiting on one."""
        if found := self.supervisor():
            self._missing_since, self._launches, self._attached = None, 0, False
            if self.settings.ray_address and found["owner"].startswith(_LOCAL):
                raise QuintainError(
                    f"The queue is being run by a local cluster ({found['owner']}), not by the one at "
                    "QUINTAIN_RAY_ADDRESS. End that with `quintain cluster down` on its machine."
                )
            return found
        self._missing_since = self._missing_since or time.monotonic()
        if time.monotonic() - self._missing_since > _START_SECONDS:
            self._missing_since, self._attached = None, False
            raise QuintainError(f"No supervisor has answered for {_START_SECONDS:g} s. {self._why()}")
        if time.monotonic() - self._missing_since < _RENEWAL_SECONDS and self._may_renew():
            return None
        if self.settings.ray_address:
            if not self._attached:
                self._attach("attach")
        elif owner := keeper(self.settings, self.database):
            self._missing_since = None
            raise QuintainError(
                f"The queue in this database belongs to another cluster ({owner}), whose supervisor is not running. "
                "Start it there with `quintain cluster up`; unfinished campaigns then continue. To work without it, "
                "use `--inline`, or move the whole queue to this machine with `quintain cluster up --take-over`."
            )
        elif not self.daemon.alive():
            if self._launches == _LAUNCHES:
                self._launches = 0
                raise QuintainError(f"The local cluster does not start. {self._why()}")
            self._launches += 1
            self._child = self.daemon.launch([*_SERVICE, "daemon"], self.settings.environment())
        return None

    def _may_renew(self) -> bool:
        last = leases.last_holder(self.database, leases.CLUSTER)
        return bool(last and not last["released"] and last["owner"] != local_owner(self.settings))

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """While this lasts, a local cluster stays. Afterwards it is gone, unless something else needs it."""
        try:
            with self.daemon.client_lock():
                yield
        finally:
            if self.daemon.alive() and not self.daemon.pin.exists():
                with contextlib.suppress(Unavailable, subprocess.TimeoutExpired):  # It stays through an outage.
                    self._await_exit()

    def _await_exit(self) -> None:
        deadline = time.monotonic() + 60
        while not self.daemon.wait_gone(0.2) and time.monotonic() < deadline:
            if has_work(self.database) or self.daemon.has_clients():
                return
        if self._child:
            self._child.wait(5)

    def status(self) -> Json:
        found = self.supervisor()
        report = {"owner": found["owner"], **found["report"]} if found else {}
        pid = self.daemon.state().get("pid") if self.daemon.alive() else None
        return {"up": bool(found), "pid": pid, **report, "mlflow_backlog": mirror.backlog(self.database)[0]}

    def up(self, take_over: bool = False) -> None:
        """With `take_over`, a local cluster runs a queue that belonged to another, provided that one has stopped."""
        owner = local_owner(self.settings)
        if self.settings.ray_address:
            self._attach("attach")  # Even if the lease is held: it outlives a dead cluster by some seconds.
            self._missing_since = time.monotonic()
        elif take_over and keeper(self.settings, self.database):
            if not (lease := leases.Lease.take(self.database, leases.CLUSTER, owner)):
                raise QuintainError("The other cluster is still running. End it first with `quintain cluster down`.")
            lease.release()
        with self.daemon.client_lock():
            while not (found := self.ensure()):
                time.sleep(0.1)
            if found["owner"] == owner:
                self.daemon.pin.touch()
                if lease := leases.Lease.take(self.database, leases.PINNED, owner):
                    lease.release()
                while not self.ensure() or (self.daemon.alive() and not self.daemon.ready.exists()):
                    time.sleep(0.1)

    def down(self) -> None:
        """End the supervisor, and the local cluster if there is one. Unfinished campaigns stay queued."""
        self.daemon.pin.unlink(missing_ok=True)
        if self.settings.ray_address:
            self._attach("detach")
        deadline = time.monotonic() + 30
        while self.daemon.alive() and time.monotonic() < deadline:
            if pid := self.daemon.state().get("pid"):
                with contextlib.suppress(psutil.Error):
                    psutil.Process(pid).terminate()
            self.daemon.wait_gone(1)
        self.daemon.clean_up()

    def _attach(self, verb: str) -> None:
        address = str(self.settings.ray_address)
        if address != "auto":  # Left to itself, Ray retries a dead address for many minutes.
            try:
                parts = urlsplit(address if "://" in address else f"//{address}")
                socket.create_connection((parts.hostname, parts.port or 6379), timeout=3).close()
            except (OSError, ValueError) as error:
                self._missing_since = None
                raise QuintainError(f"Nothing answers at QUINTAIN_RAY_ADDRESS ({address}): {error}.") from error
        try:
            subprocess.run(
                [*_SERVICE, verb],
                env=self.settings.environment(),
                capture_output=True,
                check=True,
                timeout=_START_SECONDS,
            )
        except subprocess.SubprocessError as error:
            self._missing_since = None
            said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().splitlines()[-3:]
            raise QuintainError(redact(f"Cannot use the Ray cluster at {address}. " + "\n".join(said))) from None
        self._attached = verb == "attach"

    def _why(self) -> str:
        if self.settings.ray_address:
            return "Its node must reach the database; see its log in Ray."
        last = self.daemon.log.read_text(errors="replace").strip().splitlines()[-5:]
        return redact(f"Is the disk full? The end of {self.daemon.log}:\n" + "\n".join(last))
