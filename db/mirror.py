"""The MLflow mirror: a run per campaign, with a run per cell nested under it.

SQL is the record. The mirror works through the outbox off the campaigns' path, and sending an entry twice
changes nothing, so MLflow may be down for any length of time.
"""

import contextlib
import datetime
import fcntl
import functools
import json
import logging
import os
import re
import socket
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from quintain.core.work import Json
from quintain.db.campaigns import log, rows
from quintain.db.database import Database, storable
from quintain.db.leases import Lease, LeaseLost
from quintain.db.outages import DiskFull, Unavailable
from quintain.db.schema import SEARCH, campaigns, cells, metrics, outbox, trials

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
}
"""The environment in which MLflow contacts nothing but its store."""

_POLL_SECONDS = 0.2
_BATCH = 8
"""Cells that are sent between two writes to the outbox, and to a server all at once."""
_STATUS = {"done": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}


def import_mlflow() -> Any:
    """MLflow, set to contact nothing but its store and to give up quickly on a server that is down."""
    os.environ.update(QUIET)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "8")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    return mlflow


def backlog(database: Database, campaign: str | None = None) -> tuple[int, str | None]:
    """How many entries MLflow has yet to receive, and why the last try failed, if it did."""
    query = sa.select(sa.func.count(), sa.func.max(outbox.c.error))
    with database.read() as connection:
        waiting, error = connection.execute(query.where(outbox.c.campaign_id == campaign) if campaign else query).one()
    return waiting, error or None


def settled(database: Database, campaign: str | None = None) -> bool:
    """Whether MLflow has all that it can be sent for now, so that there is no use in waiting."""
    try:
        database.fill_reserve()
    except DiskFull:
        return True
    waiting, error = backlog(database, campaign)
    return bool(error or not waiting)


class Mirror:
    def __init__(self, database: Database, uri: str, home: Path) -> None:
        self.database, self.uri = database, uri
        self.files = home / "mlflow-files"  # Left alone, a store in a database would use the working directory.
        self.served = uri.startswith(("http", "databricks"))
        self.due = threading.Event()
        """Set it to have `follow` look at once, unless it is backing off."""

    def follow(self, stop: threading.Event) -> None:
        """Drain the outbox until told to stop, backing off while MLflow is down."""
        self._connect()
        pause = 0.0
        while not stop.wait(pause):
            self.due.wait(_POLL_SECONDS)
            self.due.clear()
            try:
                pause = 0 if self.drain() is None else min(30, max(1, 2 * pause))
            except (Unavailable, LeaseLost):
                pause = 1

    def drain(self) -> str | None:
        """Send everything waiting, unless another process is doing so. Returns the last error, if any."""
        entries = sa.select(outbox).order_by(outbox.c.id)
        if not rows(self.database, entries.limit(1)):
            return None
        self.database.fill_reserve()  # A full disk could leave a new store half made.
        self._connect()
        lease = Lease.take(self.database, "mirror", f"{socket.gethostname()}:{os.getpid()}:{id(self)}")
        if lease is None:
            return None
        error = None
        try:
            waiting = defaultdict(list)
            for entry in rows(self.database, entries):
                waiting[entry["campaign_id"]].append(entry)
            for campaign, own in waiting.items():
                try:
                    self._send(lease, campaign, own)
                except (Unavailable, LeaseLost):
                    raise
                except Exception as cause:  # MLflow's stores raise their drivers' own errors.
                    error = storable(f"{type(cause).__name__}: {cause}")[:500]
                    self._note(lease, campaign, own, error)
        finally:
            lease.release()
        return error

    def _connect(self) -> None:
        """Ahead of the lease, which creating a store could outlast. Any error recurs where it can be recorded."""
        with contextlib.suppress(Exception):
            _ = self.client

    @functools.cached_property
    def client(self) -> Any:
        if not self.uri.startswith("sqlite"):
            return import_mlflow().MlflowClient(self.uri)
        self.files.mkdir(parents=True, exist_ok=True)
        with (self.files / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Two processes that create MLflow's tables at once can ruin them.
            client = import_mlflow().MlflowClient(self.uri)
            client.get_experiment_by_name("quintain")
            return client

    def _note(self, lease: Lease, campaign: str, entries: list[Json], error: str) -> None:
        first = sa.select(sa.func.min(outbox.c.id)).filter_by(campaign_id=campaign).scalar_subquery()
        with lease.write() as connection:
            connection.execute(outbox.update().where(outbox.c.id == first).values(error=error))
            if not any(entry["error"] for entry in entries):
                log(connection, campaign, f"MLflow is behind and will be caught up later. {error}", "warning")

    def _send(self, lease: Lease, identity: str, entries: list[Json]) -> None:
        """One campaign's cells, and then its state. What a user has deleted in MLflow is left deleted."""
        campaign, experiment, started = self._open(lease, identity)
        if campaign["mlflow_run"]:
            of_cells = [entry for entry in entries if entry["cell"] is not None]
            entries = [entry for entry in entries if entry["cell"] is None]
            for start in range(0, len(of_cells), _BATCH):
                self._send_cells(lease, campaign, experiment, started, of_cells[start : start + _BATCH])
            if entries:
                if campaign["family"] == SEARCH and campaign["state"] in _STATUS:
                    self._send_trials(lease, campaign, started)
                self._set_status(campaign["mlflow_run"], campaign["state"])
        with lease.write() as connection:
            connection.execute(outbox.delete().where(outbox.c.id.in_([entry["id"] for entry in entries])))

    def _send_cells(self, lease: Lease, campaign: Json, experiment: str, started: int, entries: list[Json]) -> None:
        numbers, own = [entry["cell"] for entry in entries], {"campaign_id": campaign["id"]}
        found = rows(self.database, sa.select(cells).filter_by(**own).where(cells.c.cell.in_(numbers)))
        measured = rows(self.database, sa.select(metrics).filter_by(**own).where(metrics.c.cell.in_(numbers)))
        # Looking for a run is slow, so it is done only for an entry that an earlier try has marked.
        tried = {entry["cell"] for entry in entries if entry["error"] is not None}
        batch = outbox.c.id.in_([entry["id"] for entry in entries])
        with lease.write() as connection:
            connection.execute(outbox.update().where(batch, outbox.c.error.is_(None)).values(error=""))
        sent: dict[int, str] = {}

        def send(cell: Json) -> None:
            run, stage = cell["mlflow_run"], self._stage(cell["mlflow_run"])
            if not stage:
                name = " / ".join(str(value) for value in cell["coordinates"].values())
                tags = {"mlflow.parentRunId": campaign["mlflow_run"], "quintain.knowledge": cell["knowledge"]}
                identity = f"{campaign['id']}-{cell['cell']}"
                run = self._run(experiment, identity, name, started, tags, look=cell["cell"] in tried)
            if stage != "deleted":
                points = _points([row for row in measured if row["cell"] == cell["cell"]], cell["curves"] or [])
                params = {**cell["coordinates"], "settings": cell["params"]}
                # MLflow shows the value of the latest time, and a resumed campaign may send a cell again.
                time = started + max(entry["id"] for entry in entries if entry["cell"] == cell["cell"])
                doubts = cell["doubts"] or []
                warnings = [text for text in cell["warnings"] or () if text not in doubts]
                remarks = _remarks(doubts, cell["error"] or "\n".join([*(f"In doubt: {t}" for t in doubts), *warnings]))
                self._log(run, params, [(key, value, time, step) for key, value, step in points], remarks)
                self._set_status(run, cell["state"])
            sent[cell["cell"]] = run

        try:
            with ThreadPoolExecutor(_BATCH) as threads:
                list((threads.map if self.served else map)(send, found))
        finally:
            with lease.write() as connection:
                for number, run in sent.items():
                    connection.execute(cells.update().filter_by(**own, cell=number).values(mlflow_run=run))
                connection.execute(outbox.delete().where(batch, outbox.c.cell.in_(sent)))

    def _open(self, lease: Lease, identity: str) -> tuple[Json, str, int]:
        """A campaign's row with its run, its experiment and its start. A trial's run nests under its search's.

        The run is None if a user has deleted it.
        """
        this = campaigns.c.id == identity
        [campaign] = rows(self.database, sa.select(campaigns).where(this))
        experiment = self._experiment(SEARCH if campaign["search_id"] else campaign["family"])
        started = int(campaign["submitted_at"].replace(tzinfo=datetime.UTC).timestamp() * 1000)
        if (stage := self._stage(campaign["mlflow_run"])) == "deleted":
            campaign["mlflow_run"] = None
        elif not stage:
            parent = campaign["search_id"] and self._open(lease, campaign["search_id"])[0]["mlflow_run"]
            tags = {"mlflow.parentRunId": parent} if parent else {}
            run = campaign["mlflow_run"] = self._run(experiment, identity, campaign["name"], started, tags, look=True)
            self._log(run, {**campaign["document"], "provenance": campaign["provenance"]}, [])
            with lease.write() as connection:
                connection.execute(campaigns.update().where(this).values(mlflow_run=run))
        return campaign, experiment, started

    def _stage(self, run: str | None) -> str | None:
        """`active`, `deleted`, or None for a run that this store does not have."""
        try:
            return run and str(self.client.get_run(run).info.lifecycle_stage)
        except import_mlflow().MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _send_trials(self, lease: Lease, search: Json, started: int) -> None:
        """Each stage's settings and objectives on its own run, and the findings on the search's."""
        own = {row["id"] for row in rows(self.database, sa.select(campaigns.c.id).filter_by(search_id=search["id"]))}
        for trial in rows(self.database, sa.select(trials).filter_by(campaign_id=search["id"])):
            for stage in (stage for stage in trial["stages"] if stage["campaign"] in own):
                if run := self._open(lease, stage["campaign"])[0]["mlflow_run"]:
                    points = [(_key(name), value, started, 0) for name, value in stage["values"].items()]
                    remarks = _remarks(doubts := stage.get("doubts", ()), "\n".join(f"In doubt: {t}" for t in doubts))
                    self._log(run, {"trial": trial["params"]}, points, remarks)
        if findings := search["findings"]:
            differences = findings["test"]["differences"] if findings["test"] else []
            changes = _points([{**row, "metric": f"{row['metric']}.difference"} for row in differences], [])
            best = {"best": findings["best"]["params"]} if findings["best"] else {}
            remarks = _remarks(findings.get("doubts", ()), findings["verdict"])
            self._log(search["mlflow_run"], best, [(key, value, started, 0) for key, value, _ in changes], remarks)

    def _experiment(self, family: str) -> str:
        # On Databricks an experiment is a file of the workspace, in a folder that exists.
        name = f"/Shared/quintain-{family}" if self.uri.startswith("databricks") else f"quintain/{family}"
        found = self.client.get_experiment_by_name(name)
        if found is None:
            return str(self.client.create_experiment(name, None if self.served else self.files.as_uri()))
        if found.lifecycle_stage == "deleted":
            self.client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def _run(self, experiment: str, identity: str, name: str, started: int, tags: dict[str, str], look: bool) -> str:
        """The run with this identity. A crash may have come between creating it and recording its id."""
        found = look and self.client.search_runs([experiment], f"tags.`quintain.id` = '{identity}'", max_results=1)
        tags = {**tags, "quintain.id": identity}
        return str((found[0] if found else self.client.create_run(experiment, started, tags, name[:250])).info.run_id)

    def _log(self, run: str, params: Json, points: list[tuple[str, float, int, int]], tags: Json | None = None) -> None:
        from mlflow.entities import Metric, Param, RunTag

        flat = {_key(key): storable(value)[:6000] for key, value in _flatten(params, "")}
        kinds = ((Metric, points), (Param, flat.items()), (RunTag, (tags or {}).items()))
        self.client.log_batch(run, *([kind(*item) for item in items] for kind, items in kinds))

    def _set_status(self, run: str, state: str) -> None:
        if state in _STATUS:
            self.client.set_terminated(run, _STATUS[state])
        else:
            self.client.update_run(run, "RUNNING")


def _remarks(doubts: Sequence[str], note: str) -> Json:
    return {"quintain.in_doubt": str(bool(doubts)).lower(), "mlflow.note.content": note[-5000:]}


def _points(found: list[Json], curves: list[Json]) -> list[tuple[str, float, int]]:
    points = [
        (_key(row["metric"] + suffix), row[column], 0)
        for row in found
        for column, suffix in (("value", ""), ("low", ".low"), ("high", ".high"), ("n", ".n"))
        if row[column] is not None
    ]
    for curve in curves:
        # MLflow's steps are integers, so any other axis is logged by index.
        steps = curve["x"] if all(x == int(x) for x in curve["x"]) else range(len(curve["x"]))
        points += [(_key(curve["name"]), y, int(step)) for step, y in zip(steps, curve["y"], strict=True)]
    return points


def _flatten(value: Any, path: str) -> list[tuple[str, str]]:
    if isinstance(value, dict):
        return [item for key, inner in value.items() for item in _flatten(inner, f"{path}.{key}" if path else key)]
    return [(path, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))]


def _key(name: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", name)[:250]
