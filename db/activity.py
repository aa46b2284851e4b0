"""What is running, where, and how fast."""

import sqlalchemy as sa

from quintain.core.work import Json
from quintain.db.campaigns import rows
from quintain.db.database import Database
from quintain.db.schema import ACTIVE, campaigns, cells, leases, logs, steps

_COMPUTED = (steps.c.state == "done") & (steps.c.attempts > 0)


def supervisors(database: Database) -> list[Json]:
    """Each live supervisor's lease `name`, `owner` and `report`."""
    live = sa.select(*leases.c["name", "owner", "report"]).where(leases.c.expires > database.clock)
    return rows(database, live.where(leases.c.report.is_not(None)).order_by(leases.c.name))


def last_ended(database: Database, count: int) -> list[Json]:
    c = campaigns.c
    query = sa.select(*c["id", "name", "family", "state", "steps", "steps_done", "submitted_at", "finished_at"])
    query = query.where(c.state.not_in(ACTIVE), c.search_id.is_(None))
    return rows(database, query.order_by(c.finished_at.desc()).limit(count))


def computed_steps(database: Database) -> dict[str, int]:
    """How many steps each active campaign or search has run itself, and not found in the cache."""
    active = sa.select(campaigns.c.id).where(campaigns.c.state.in_(ACTIVE))
    owner = sa.func.coalesce(campaigns.c.search_id, campaigns.c.id)
    own = sa.select(sa.func.count()).where(steps.c.campaign_id == campaigns.c.id, _COMPUTED).scalar_subquery()
    found: dict[str, int] = {}
    for row in rows(database, sa.select(owner.label("id"), own.label("count")).where(owner.in_(active))):
        found[row["id"]] = found.get(row["id"], 0) + row["count"]
    return found


def machines(database: Database, campaign: str) -> list[Json]:
    """The steps and seconds that each node and device gave to a campaign."""
    where = (steps.c.provenance[key].as_string().label(key) for key in ("node", "device"))
    done = sa.select(*where, steps.c.seconds).where(steps.c.campaign_id == campaign, _COMPUTED).subquery()
    totals = sa.func.count().label("steps"), sa.func.sum(done.c.seconds).label("seconds")
    return rows(database, sa.select(done.c.node, done.c.device, *totals).group_by(done.c.node, done.c.device))


def finished_cells(database: Database, campaign: str) -> int:
    query = sa.select(sa.func.count()).where(cells.c.campaign_id == campaign, cells.c.state != "pending")
    with database.read() as connection:
        return connection.scalar(query) or 0


def last_messages(database: Database, campaign: str, count: int = 100) -> list[Json]:
    query = sa.select(*logs.c["time", "level", "message"]).where(logs.c.campaign_id == campaign)
    return rows(database, query.order_by(logs.c.id.desc()).limit(count))[::-1]
