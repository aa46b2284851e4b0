"""The supervisor as a service on Ray. `main` runs a local cluster or attaches to a remote one."""

import contextlib
import functools
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from typing import TYPE_CHECKING, Any

import psutil

from quintain.cluster import environments, local, logs
from quintain.db.database import Database
from quintain.db.leases import CLUSTER, Lease
from quintain.db.mirror import QUIET, Mirror, settled
from quintain.db.outages import Unavailable
from quintain.jobs.runtime.answering import answer_requests
from quintain.jobs.runtime.deployment import daemon_of, has_work, keeper, local_owner
from quintain.jobs.runtime.supervisor import Supervisor
from quintain.jobs.runtime.worker_config import WorkerConfig
from quintain.jobs.settings import Settings

if TYPE_CHECKING:
    from quintain.cluster.pool import RayPool

_CONNECT_SECONDS = 15.0


def serve(settings: Settings, owner: str, pool: "RayPool", stop: threading.Event) -> None:
    from quintain.jobs.search.launcher import (
        supervise_searches,  # It imports Ray, which `run_daemon` must set up first.
    )

    database = Database.open(settings.db_url)

    def allowed() -> bool:
        """A local cluster that has lost the queue to a team's does not take it back when that one stops."""
        return bool(settings.ray_address) or not keeper(settings, database)

    if not (lease := Lease.wait_for(database, CLUSTER, owner, stop, allowed)):
        return
    over = threading.Event()
    mirror = Mirror(database, settings.mlflow_uri, settings.home)
    threading.Thread(target=mirror.follow, args=(over,), daemon=True).start()
    supervisor = Supervisor(lease, pool, settings.attempts)
    threading.Thread(target=answer_requests, args=(supervisor, pool, settings.attempts, over), daemon=True).start()
    searching = threading.Thread(target=supervise_searches, args=(settings, database, over), daemon=True)
    searching.start()
    try:
        while not stop.is_set():
            running = len(supervisor.campaigns)
            supervisor.tick()
            if len(supervisor.campaigns) < running:  # Its client is waiting for MLflow.
                mirror.due.set()
    finally:
        over.set()
        searching.join(5)
        lease.release()


def start(settings: Settings, owner: str) -> Any:
    """Start the supervisor on the Ray cluster that this process is connected to."""
    from quintain.cluster import supervisor_actor

    serving = functools.partial(serve, settings, owner)
    return supervisor_actor.start(_name(settings), serving, WorkerConfig.of(settings, inline=False), settings.gpu_share)


def _name(settings: Settings) -> str:
    return f"supervisor-{settings.store_id}"


def run_daemon(settings: Settings) -> None:
    daemon = daemon_of(settings)
    daemon.detach()
    logs.limit(daemon.log)
    scratch = tempfile.mkdtemp(prefix="quintain-", dir="/tmp")  # TMPDIR may be too long for a socket's path.
    daemon.record(scratch)
    try:
        os.environ.update(QUIET)
        local.isolate(daemon.folder / "token")
        environments.serve(daemon)
        local.start(scratch, settings.workers)
        daemon.record(scratch)
        _watch_cluster(settings, scratch)
    finally:
        with contextlib.suppress(OSError):
            daemon.record(scratch)
        daemon.clean_up()


def _watch_cluster(settings: Settings, scratch: str) -> None:
    from quintain.cluster import supervisor_actor

    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    daemon, database = daemon_of(settings), Database.open(settings.db_url)
    vital = [child for child in psutil.Process().children() if child.name() in ("raylet", "gcs_server")]
    actor = start(settings, local_owner(settings))
    recorded = 0.0
    while not stop.wait(0.1):
        if any(process.status() == psutil.STATUS_ZOMBIE for process in vital):
            raise SystemExit("Ray has died.")
        if time.monotonic() - recorded > 5:
            recorded = time.monotonic()
            with contextlib.suppress(OSError):  # On a full disk the last record stands.
                daemon.record(scratch)
        if daemon.pin.exists():
            if not daemon.ready.exists():
                supervisor_actor.warm(actor)
                daemon.ready.touch()
            continue
        with daemon.exclude_clients() as no_clients, contextlib.suppress(Unavailable):
            if no_clients and not has_work(database) and settled(database):
                break
    supervisor_actor.end(_name(settings))


def attach(settings: Settings, up: bool) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    from quintain.cluster import supervisor_actor

    watchdog = threading.Timer(_CONNECT_SECONDS, _give_up)  # Ray retries a port that is not its own for minutes.
    watchdog.daemon = True
    watchdog.start()
    ray.init(
        address=settings.ray_address,
        namespace=supervisor_actor.NAMESPACE,
        logging_level=logging.ERROR,
        log_to_driver=False,
    )
    watchdog.cancel()
    if up:
        head = min(node["NodeID"] for node in ray.nodes() if supervisor_actor.HEAD in node["Resources"])
        supervisor_actor.warm(start(settings, f"ray:{head[:12]}"))
    else:
        supervisor_actor.end(_name(settings))


def _give_up() -> None:
    print(f"It did not answer as a Ray cluster within {_CONNECT_SECONDS:g} s.", file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    settings = Settings.load()
    if sys.argv[1] == "daemon":
        run_daemon(settings)
        os._exit(0)  # Ray's exit handlers would wait for processes that are already gone.
    attach(settings, up=sys.argv[1] == "attach")
