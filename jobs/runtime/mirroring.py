"""Getting a finished campaign to MLflow: while the caller waits, or from a process of its own."""

import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from quintain.db import mirror
from quintain.db.database import Database
from quintain.db.leases import LeaseLost
from quintain.db.outages import Unavailable
from quintain.jobs.settings import Settings

_SENDER = [sys.executable, "-c", "from quintain.jobs.runtime.mirroring import main; main()"]
_LOCAL_SECONDS, _REMOTE_SECONDS = 60.0, 2.0

_background = ThreadPoolExecutor(1)  # Python waits for it at exit, so a script's last campaign is not left behind.
_scheduled: dict[str, Future[None]] = {}


def send(database: Database, settings: Settings, campaign: str) -> None:
    mirror.import_mlflow()
    sending = threading.Thread(target=catch_up, args=(database, settings), daemon=True)
    sending.start()
    wait(database, settings, campaign, sending)


def wait(database: Database, settings: Settings, campaign: str, sending: threading.Thread | None = None) -> None:
    """Give MLflow a moment to catch up. A server that is down or slow is left for later."""
    local = settings.mlflow_uri.startswith("sqlite") and not settings.ray_address
    deadline = time.monotonic() + (_LOCAL_SECONDS if local else _REMOTE_SECONDS)
    while time.monotonic() < deadline and not mirror.settled(database, campaign):
        if sending and sending.is_alive():
            sending.join(0.2)  # Looking more often would take the interpreter from it.
        else:
            time.sleep(0.005)


def send_later(database: Database, settings: Settings) -> None:
    """Return at once. Importing MLflow takes seconds, and changes the environment and the logging of a process."""

    def run(environment: dict[str, str]) -> None:
        if _exists(database) and mirror.backlog(database)[0]:
            quiet = subprocess.DEVNULL  # What goes wrong is in the outbox and in the campaign's log.
            subprocess.run(
                _SENDER, env=environment, cwd="/", stdin=quiet, stdout=quiet, stderr=quiet, timeout=_LOCAL_SECONDS
            )

    earlier = _scheduled.get(settings.store_id)
    if not earlier or earlier.running() or earlier.done():
        _scheduled[settings.store_id] = _background.submit(run, settings.environment())


def catch_up(database: Database, settings: Settings) -> str | None:
    """Send all that waits, or wait for the process that is sending it. Returns the last error, if any."""
    sender = mirror.Mirror(database, settings.mlflow_uri, settings.home)
    deadline = time.monotonic() + _LOCAL_SECONDS
    try:
        while mirror.backlog(database)[0] and time.monotonic() < deadline:
            with contextlib.suppress(LeaseLost):
                if error := sender.drain():
                    return error
            time.sleep(0.05)
    except Unavailable as cause:
        return str(cause)
    return None


def _exists(database: Database) -> bool:
    """A temporary workspace may be gone by now, and must not come back."""
    return not database.sqlite or Path(database.url.database or "").exists()


def main() -> None:
    settings = Settings.load()
    database = Database.open(settings.db_url)
    mirror.import_mlflow()
    if _exists(database):
        catch_up(database, settings)
