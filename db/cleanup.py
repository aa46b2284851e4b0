"""Deleting campaigns, and collecting the artifacts that no campaign refers to any more."""

import contextlib
import datetime
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from quintain.core.errors import Damaged, QuintainError
from quintain.db import request_counts
from quintain.db.artifacts import Artifacts
from quintain.db.campaigns import rows, statuses
from quintain.db.database import Database, now
from quintain.db.leases import SECONDS, Lease
from quintain.db.schema import ACTIVE, cache, campaigns, leases, outbox, requests, steps

GRACE = 3600.0
"""Seconds for which a file that SQL does not know may belong to a submission or a step that is under way."""

_SETTLING = datetime.timedelta(seconds=2)
_NAME = re.compile(r"[0-9a-f]{64}(?:\.\w+)?")
_MANIFEST = re.compile(r'"(?:manifest|packed)": ?"([0-9a-f]{64})"')


def delete(database: Database, ids: Sequence[str]) -> int:
    """Delete campaigns, all or none, and with a search those it ran. Returns how many went."""
    c = campaigns.c
    doomed = c.id.in_(ids) | c.search_id.in_(ids)
    found = rows(database, sa.select(c.id, c.search_id, c.queue, c.state, c.finished_at).where(doomed))
    for row in found:
        if row["search_id"] and row["search_id"] not in ids:
            raise QuintainError(f"{row['id']} is a trial of the search {row['search_id']}. Delete that instead.")
    # A supervisor learns of a cancellation within a moment, and until then may still write to the campaign's log.
    if any(row["state"] == "cancelled" and now() - row["finished_at"] < _SETTLING for row in found):
        time.sleep(_SETTLING.total_seconds())
    with _mirror_paused(database, doomed), database.write() as connection:
        for campaign, state in connection.execute(sa.select(c.id, c.state).where(doomed).with_for_update()):
            if state in ACTIVE:
                raise QuintainError(f"{campaign} is {state}. Run `quintain cancel {campaign}` first.")
        connection.execute(campaigns.delete().where(doomed))
        connection.execute(
            leases.delete().where(leases.c.name.in_([r["queue"] for r in found if r["id"] in r["queue"]]))
        )
    return len(found)


@contextlib.contextmanager
def _mirror_paused(database: Database, doomed: sa.ColumnElement[bool]) -> Iterator[None]:
    """Keeps the MLflow mirror from being half-way through a campaign as it vanishes."""
    waiting = sa.select(outbox.c.id).join(campaigns).where(doomed).limit(1)
    deadline, lease = time.monotonic() + 2 * SECONDS, None
    while rows(database, waiting) and not (lease := Lease.take(database, "mirror", uuid.uuid4().hex)):
        if time.monotonic() > deadline:
            raise QuintainError("Results are still being sent to MLflow. Try again in a moment.")
        time.sleep(0.1)
    try:
        yield
    finally:
        if lease:
            lease.release()


@dataclass
class CollectionReport:
    removed: list[str] = field(default_factory=list)
    bytes: int = 0
    spared: int = 0
    """Files that nothing refers to, but that are too new to be sure of."""
    spared_bytes: int = 0


def collect(database: Database, artifacts: Artifacts, dry_run: bool = False, grace: float = GRACE) -> CollectionReport:
    """Forget the cached steps that no campaign holds, then remove the files that nothing refers to."""
    started = time.time()
    idle = not statuses(database, active=True, limit=1)
    unheld = cache.c.key.in_(sa.select(cache.c.key).except_(sa.select(steps.c.key)))
    with database.write() as connection:
        if not database.sqlite:  # A campaign that is being queued must either hold its steps or miss the cache.
            connection.exec_driver_sql("LOCK TABLE steps IN SHARE MODE")
        finished = {
            name
            for outputs in connection.scalars(sa.select(cache.c.outputs).where(unheld))
            for name in outputs.values()
        }
        if not dry_run:
            connection.execute(cache.delete().where(unheld))

    wanted = {"objects": _referred(database, artifacts, ~unheld if dry_run else sa.true())}
    wanted |= {"index": wanted["objects"], "damaged": set()}
    unfinished = sa.select(steps.c.key).where(steps.c.state != "done")
    wanted["checkpoints"] = {row["key"] for row in rows(database, unfinished)}
    submissions = sa.select(campaigns.c.provenance["submission"]["id"].as_string().label("id"))
    known, counts = {row["id"] for row in rows(database, submissions)}, artifacts.files(request_counts.FOLDER)
    wanted[request_counts.FOLDER] = {file.base_name for file in counts if file.path.split("/")[-2] in known}
    report = CollectionReport()
    for folder, names in wanted.items():
        for file in artifacts.files(folder):
            if file.base_name in names:
                continue
            # While nothing runs, no step can be about to record a finished step's output again.
            sure = idle and file.base_name in finished
            if artifacts.last_wanted(file) > started - (0 if sure else grace):
                report.spared, report.spared_bytes = report.spared + 1, report.spared_bytes + file.size
                continue
            report.removed.append(file.base_name)
            report.bytes += file.size
            if not dry_run:
                artifacts.remove(file)
    return report


def _referred(database: Database, artifacts: Artifacts, kept: sa.ColumnElement[bool]) -> set[str]:
    """Whatever looks like an artifact's name anywhere in SQL, and the files that the manifests among them list."""
    sources = (
        (campaigns.c["document", "resolved", "provenance", "findings"], sa.true()),
        (requests.c["question", "reply"], sa.true()),
        (steps.c["job", "outputs"], sa.true()),
        ([cache.c.outputs], kept),
    )
    names: set[str] = set()
    manifests: set[str] = set()
    with database.read() as connection:
        for columns, where in sources:
            texts = sa.select(*(sa.cast(column, sa.Text) for column in columns)).where(where)
            for row in connection.execute(texts.execution_options(yield_per=1000)):
                text = " ".join(filter(None, row))
                names.update(_NAME.findall(text))
                manifests.update(_MANIFEST.findall(text))
        for inputs in connection.scalars(sa.select(campaigns.c.provenance["inputs"])):
            manifests.update((inputs or {}).values())
    for manifest in manifests:
        with contextlib.suppress(Damaged):
            names.update(_NAME.findall(artifacts.data(manifest).decode()))
    return names
