"""What a client does to campaigns: queue, steer and follow them."""

import secrets
from typing import Any

import sqlalchemy as sa

from quintain.core.errors import QuintainError
from quintain.core.work import Json
from quintain.db.database import Database, now, storable
from quintain.db.schema import ACTIVE, campaigns, cells, leases, logs, outbox, steps, trials


def new_id() -> str:
    # The letter keeps spreadsheets and YAML from reading an id as a number.
    return "c" + secrets.token_hex(5)


def enqueue(database: Database, campaign: str, plan: Json, queue: str, search: str | None = None) -> None:
    """Store a plan, as `jobs.planner` makes it, for the holder of the lease `queue` to run."""
    head = {key: plan[key] for key in ("name", "family", "headline", "priority", "document", "resolved", "provenance")}
    counts = {"steps": len(plan["steps"]), "steps_done": 0, "progress": 0, "search_id": search}
    head["roles"] = plan.get("roles")
    pending = {"campaign_id": campaign, "state": "pending"}
    children = {
        steps: [{**pending, "position": i, "attempts": 0, **step} for i, step in enumerate(plan["steps"])],
        cells: [{**pending, "cell": i, **cell} for i, cell in enumerate(plan["cells"])],
        trials: [{"campaign_id": campaign, **trial} for trial in plan.get("trials", ())],
    }
    with database.write() as connection:
        connection.execute(
            campaigns.insert().values(id=campaign, state="queued", queue=queue, submitted_at=now(), **head, **counts)
        )
        for table, values in children.items():
            if values:
                connection.execute(table.insert(), values)
        log(connection, campaign, "submitted")
        for note in plan["notes"]:
            log(connection, campaign, note, "note")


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


def cancel(database: Database, campaign: str) -> None:
    """Stop a campaign, or a search with its trials."""
    with database.write() as connection:
        for named in (campaigns.c.id, campaigns.c.search_id):
            stop = campaigns.update().where(named == campaign, campaigns.c.state.in_(ACTIVE))
            stop = stop.values(state="cancelled", finished_at=now(), eta=None)
            for stopped in connection.scalars(stop.returning(campaigns.c.id)).all():
                connection.execute(outbox.insert().values(campaign_id=stopped))
                log(connection, stopped, "cancelled")


def resume(database: Database, campaign: str, queue: str) -> None:
    """Queue a campaign again. Its finished steps stay; its failed ones get new attempts."""
    with database.write() as connection:
        again = campaigns.update().where(campaigns.c.id == campaign, campaigns.c.state != "done")
        if connection.execute(again.values(state="queued", queue=queue, finished_at=None)).rowcount:
            for table, extra in ((steps, {"attempts": 0}), (cells, {})):
                failed = table.update().where(table.c.campaign_id == campaign, table.c.state == "failed")
                connection.execute(failed.values(state="pending", error=None, **extra))
            log(connection, campaign, "resumed")


def statuses(
    database: Database, campaign: str | None = None, active: bool = False, limit: int | None = None
) -> list[Json]:
    """Newest first, without the trials of searches. `supervised` says whether anything is alive to run the campaign."""
    c = campaigns.c
    alive = sa.exists().where(leases.c.name == c.queue, leases.c.expires > database.clock)
    columns = (c.id, c.name, c.family, c.state, c.priority, c.steps, c.steps_done, c.progress, c.eta)
    query = sa.select(*columns, c.submitted_at, c.finished_at, c.queue, alive.label("supervised"))
    query = query.where(c.search_id.is_(None) if campaign is None else c.id == campaign)
    if active:
        query = query.where(c.state.in_(ACTIVE))
    return rows(database, query.order_by(c.submitted_at.desc()).limit(limit))


def messages(database: Database, campaign: str, after: int = 0) -> list[Json]:
    query = sa.select(logs.c.id, logs.c.time, logs.c.level, logs.c.message)
    return rows(database, query.where(logs.c.campaign_id == campaign, logs.c.id > after).order_by(logs.c.id))


def log(connection: sa.Connection, campaign: str, message: str, level: str = "info") -> None:
    connection.execute(
        logs.insert(), {"campaign_id": campaign, "time": now(), "level": level, "message": storable(message)}
    )


def rows(database: Database, query: Any) -> list[Json]:
    with database.read() as connection:
        return [dict(row) for row in connection.execute(query).mappings()]
