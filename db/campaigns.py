"""What a client does to campaigns: queue, steer and follow them."""

import datetime
import secrets
from typing import TYPE_CHECKING, Any, TypedDict, cast

import sqlalchemy as sa

from quintain.core.errors import QuintainError
from quintain.core.work import Json
from quintain.db.database import Database, now, storable
from quintain.db.schema import ACTIVE, campaigns, cells, leases, logs, metrics, outbox, steps

if TYPE_CHECKING:
    from quintain.core.plan import Job, Plan


class Status(TypedDict):
    id: str
    name: str
    family: str
    state: str
    priority: int
    steps: int
    steps_done: int
    progress: float
    eta: float | None
    submitted_at: datetime.datetime
    finished_at: datetime.datetime | None
    queue: str
    supervised: bool
    """Whether anything is alive to run it."""


class Progress(TypedDict, total=False):
    """The columns of `campaigns` that change while one runs."""

    state: str
    steps: int
    steps_done: int
    progress: float
    eta: float | None


def new_id() -> str:
    # The letter keeps spreadsheets and YAML from reading an id as a number.
    return "c" + secrets.token_hex(5)


def enqueue(database: Database, campaign: str, plan: "Plan", queue: str, search: str | None = None) -> None:
    """Store a plan for the holder of the lease `queue` to run."""
    pending = {"campaign_id": campaign, "state": "pending"}
    step_rows = [
        {**pending, "position": i, "attempts": 0, "key": job.pop("key"), "title": job.pop("title"), "job": job}
        for i, job in enumerate(step.dump() for step in plan.steps)
    ]
    cell_rows = [{**pending, "cell": i, **cell, "doubts": plan.doubts(cell)} for i, cell in enumerate(plan.cells)]
    own = {"family": plan.family, "resolved": plan.resolved, "roles": plan.roles.dump(), "steps": len(plan.steps)}
    with database.write() as connection:
        insert(connection, campaign, plan, queue, {**own, "search_id": search})
        for table, values in ((steps, step_rows), (cells, cell_rows)):
            if values:
                connection.execute(table.insert(), values)


def insert(connection: sa.Connection, identity: str, job: "Job", queue: str, own: Json) -> None:
    """Add a campaign's or a search's row. `own` has the columns in which the two differ."""
    head = job.model_dump(include={"name", "headline", "priority", "document", "provenance"})
    start = {"state": "queued", "queue": queue, "submitted_at": now(), "steps_done": 0, "progress": 0}
    connection.execute(campaigns.insert().values(id=identity, **head, **start, **own))
    log(connection, identity, "submitted")
    for note in job.notes:
        log(connection, identity, note, "note")


def find(database: Database, prefix: str) -> str:
    """The campaign with this id, the only one whose id starts so, or the latest of this name."""
    with database.read() as connection:
        query = sa.select(campaigns.c.id).order_by(campaigns.c.submitted_at.desc())
        found = connection.scalars(query.where(campaigns.c.id == prefix)).all()
        found = found or connection.scalars(query.where(campaigns.c.name == prefix).limit(1)).all()
        found = found or connection.scalars(query.where(campaigns.c.id.startswith(prefix, autoescape=True))).all()
    if len(found) != 1:
        raise QuintainError(f"{len(found) or 'No'} campaigns match '{prefix}'. `quintain list` shows them all.")
    return str(found[0])


def submission_of(database: Database, campaign: str) -> str:
    """The id of the submission that a campaign or a search came from."""
    named = campaigns.c.provenance["submission"]["id"].as_string().label("id")
    return str(rows(database, sa.select(named).where(campaigns.c.id == campaign))[0]["id"] or "")


def cancel(database: Database, campaign: str) -> None:
    """Stop a campaign, or a search with its trials."""

    def write() -> None:
        with database.write() as connection:
            for named in (campaigns.c.id, campaigns.c.search_id):
                stop(connection, named == campaign, "cancelled", "cancelled")

    database.using_reserve(write)


def stop(connection: sa.Connection, chosen: sa.ColumnElement[bool], state: str, why: str) -> None:
    """End campaigns as they stand. Their steps are left alone, so this writes little."""
    ending = campaigns.update().where(chosen, campaigns.c.state.in_(ACTIVE))
    for stopped in connection.scalars(
        ending.values(state=state, finished_at=now(), eta=None).returning(campaigns.c.id)
    ).all():
        connection.execute(outbox.insert().values(campaign_id=stopped))
        log(connection, stopped, why, "error" if state == "failed" else "info")


def resume(database: Database, campaign: str, queue: str) -> None:
    """Queue a campaign again. Its failed steps get new attempts, as do those that went on without them."""
    with database.write() as connection:
        again = campaigns.update().where(campaigns.c.id == campaign, campaigns.c.state != "done")
        if connection.execute(again.values(state="queued", queue=queue, finished_at=None)).rowcount:
            _reopen(connection, campaign)
            log(connection, campaign, "resumed")


def _reopen(connection: sa.Connection, campaign: str) -> None:
    again: set[str] = set()
    plan = sa.select(steps.c.key, steps.c.state, steps.c.job["reads"]).where(steps.c.campaign_id == campaign)
    for key, state, reads in connection.execute(plan.order_by(steps.c.position)).all():
        if state == "failed" or (state == "done" and not again.isdisjoint(reads)):
            again.add(key)
    table = connection.execute(sa.select(*cells.c["cell", "summary_key", "state"]).filter_by(campaign_id=campaign))
    numbers = [cell for cell, key, state in table if key in again or state == "failed"]
    pending = {"state": "pending", "error": None}
    at: sa.BindParameter[Any] = sa.bindparam("at")
    for statement, places in (
        (steps.update().filter_by(campaign_id=campaign, key=at).values(**pending, attempts=0, outputs=None), again),
        (cells.update().filter_by(campaign_id=campaign, cell=at).values(**pending, warnings=None), numbers),
        (metrics.delete().filter_by(campaign_id=campaign, cell=at), numbers),
    ):
        if places:
            connection.execute(statement, [{"at": place} for place in places])


def supervised(database: Database) -> sa.Label[bool]:
    """A column that says whether anything is alive to run a campaign."""
    return sa.exists().where(leases.c.name == campaigns.c.queue, leases.c.expires > database.clock).label("supervised")


def statuses(
    database: Database, campaign: str | None = None, active: bool = False, limit: int | None = None
) -> list[Status]:
    """Newest first, without the trials of searches."""
    c = campaigns.c
    columns = (c.id, c.name, c.family, c.state, c.priority, c.steps, c.steps_done, c.progress, c.eta)
    query = sa.select(*columns, c.submitted_at, c.finished_at, c.queue, supervised(database))
    query = query.where(c.search_id.is_(None) if campaign is None else c.id == campaign)
    if active:
        query = query.where(c.state.in_(ACTIVE))
    return cast(list[Status], rows(database, query.order_by(c.submitted_at.desc()).limit(limit)))


def messages(database: Database, campaign: str, after: int = 0) -> list[Json]:
    query = sa.select(logs.c.id, logs.c.time, logs.c.level, logs.c.message)
    return rows(database, query.where(logs.c.campaign_id == campaign, logs.c.id > after).order_by(logs.c.id))


def why_stopped(database: Database, campaign: str) -> str | None:
    """The error that ended a campaign or a search as a whole, if one did."""
    query = sa.select(logs.c.level, logs.c.message).where(logs.c.campaign_id == campaign, logs.c.level != "warning")
    last = rows(database, query.order_by(logs.c.id.desc()).limit(1))
    return next((line["message"] for line in last if line["level"] == "error"), None)


def log(connection: sa.Connection, campaign: str, message: str, level: str = "info") -> None:
    connection.execute(
        logs.insert(), {"campaign_id": campaign, "time": now(), "level": level, "message": storable(message)}
    )


def rows(database: Database, query: Any) -> list[Json]:
    with database.read() as connection:
        return [dict(row) for row in connection.execute(query).mappings()]
