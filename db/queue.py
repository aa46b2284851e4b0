"""What the supervisor does to the queue. Each write is one transaction under its lease."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from quintain.core.campaign import Execution
from quintain.core.doubts import NO_ADAPTIVE_ATTACK
from quintain.core.plan import PlannedStep
from quintain.core.submission import Submission
from quintain.core.work import Json, Outputs, StepResult
from quintain.db.campaigns import Progress, log, rows, stop
from quintain.db.database import Database, now, storable
from quintain.db.leases import Lease
from quintain.db.schema import ACTIVE, SEARCH, cache, campaigns, cells, metrics, outbox, steps

_STEP = steps.update().where(steps.c.campaign_id == sa.bindparam("of"), steps.c.key == sa.bindparam("at"))
_CELL = cells.update().where(cells.c.campaign_id == sa.bindparam("of"), cells.c.cell == sa.bindparam("at"))


@dataclass
class QueuedStep:
    planned: PlannedStep
    state: str
    attempts: int
    outputs: Outputs | None
    uncacheable: bool | None


@dataclass(frozen=True)
class QueuedCampaign:
    id: str
    priority: int
    execution: Execution
    plugins: list[Json]
    versions: dict[str, str]
    """Those of the process that planned it."""
    submission: Submission
    steps: list[QueuedStep]
    summary_keys: dict[int, str]
    """The step that finishes each cell."""


@dataclass
class Changes:
    """All that one round of the supervisor has to record."""

    steps: list[tuple[str, str, int, StepResult | str | None]] = field(default_factory=list)
    """Campaign, key, attempts, and a result, an error, or None for a step that will be tried again."""
    cells: list[tuple[str, int, Json | str]] = field(default_factory=list)
    """Campaign, cell, and a summary or an error."""
    forgotten: list[str] = field(default_factory=list)
    """Keys to take out of the cache, before anything is added."""
    reopened: list[tuple[str, str]] = field(default_factory=list)
    """Campaign and key of each finished step that has to run again."""
    campaigns: dict[str, Progress] = field(default_factory=dict)
    logs: list[tuple[str, str, str]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.steps or self.cells or self.campaigns or self.logs)


def cached(database: Database, keys: Iterable[str]) -> dict[str, StepResult]:
    found = {}
    pending = iter(keys)
    while batch := list(itertools.islice(pending, 500)):
        for row in rows(database, sa.select(cache).where(cache.c.key.in_(batch))):
            key = row.pop("key")
            found[key] = StepResult(**row)
    return found


def forget(connection: sa.Connection, keys: list[str]) -> None:
    if keys:
        connection.execute(cache.delete().where(cache.c.key == sa.bindparam("at")), [{"at": k} for k in sorted(keys)])


class Queue:
    def __init__(self, lease: Lease) -> None:
        self.lease, self.database = lease, lease.database
        query = sa.select(campaigns.c.id, campaigns.c.state).order_by(campaigns.c.submitted_at)
        ours = (campaigns.c.queue == lease.name, campaigns.c.family != SEARCH)
        self._active = query.where(campaigns.c.state.in_(ACTIVE), *ours)

    def active(self) -> dict[str, str]:
        """The state of each campaign that should be running, oldest first."""
        return {row["id"]: row["state"] for row in rows(self.database, self._active)}

    def admit(self, campaign: str) -> QueuedCampaign | None:
        """Mark a campaign running, and return it, unless it has just been cancelled."""
        start = campaigns.update().where(campaigns.c.id == campaign, campaigns.c.state.in_(ACTIVE))
        with self.lease.write() as connection:
            started = start.values(state="running").returning(*campaigns.c["priority", "resolved", "provenance"])
            head = connection.execute(started).first()
            if head is None:
                return None
            connection.execute(outbox.insert().values(campaign_id=campaign))
        plan = sa.select(*steps.c["key", "title", "job", "state", "attempts", "outputs", "flawed"])
        summaries = sa.select(*cells.c["cell", "summary_key"]).filter_by(campaign_id=campaign)
        with self.database.read() as connection:
            found = connection.execute(plan.filter_by(campaign_id=campaign).order_by(steps.c.position))
            queued = [QueuedStep(PlannedStep(key=key, title=title, **job), *rest) for key, title, job, *rest in found]
            summary_keys = {row.cell: row.summary_key for row in connection.execute(summaries)}
        execution, plugins = Execution(**head.resolved[0]["execution"]), head.resolved[0]["plugins"]
        versions, submission = head.provenance.get("versions", {}), Submission(**head.provenance.get("submission", {}))
        return QueuedCampaign(campaign, head.priority, execution, plugins, versions, submission, queued, summary_keys)

    def commit(self, changes: Changes, report: Json | None = None) -> None:
        """Record results, states and the MLflow outbox together. For the cache, the first commit wins."""
        with self.lease.write(report) as connection:
            # Campaign rows first and in one order, as clients lock them, so that PostgreSQL sees no deadlock.
            for campaign, values in sorted(changes.campaigns.items()):
                running = campaigns.update().where(campaigns.c.id == campaign, campaigns.c.state == "running")
                ended = {"finished_at": now()} if "state" in values else {}
                connection.execute(running.values(**values, **ended))
            self._commit_steps(connection, changes)
            for campaign, cell, result in changes.cells:
                self._commit_cell(connection, campaign, cell, result)
            ended_now = [campaign for campaign, values in changes.campaigns.items() if "state" in values]
            if named := {*ended_now, *(campaign for campaign, _, _ in changes.logs)}:
                # One may have been cancelled and deleted while the supervisor was cut off.
                existing = set(connection.scalars(sa.select(campaigns.c.id).where(campaigns.c.id.in_(named))))
                for campaign in existing.intersection(ended_now):
                    connection.execute(outbox.insert().values(campaign_id=campaign))
                for campaign, level, message in changes.logs:
                    if campaign in existing:
                        log(connection, campaign, message, level)

    def fail_all(self, why: str) -> None:
        """End every campaign and search of the queue, even on a full disk."""
        ours = campaigns.c.queue == self.lease.name

        def write() -> None:
            with self.lease.write() as connection:
                stop(connection, ours, "failed", why)

        if rows(self.database, sa.select(campaigns.c.id).where(ours, campaigns.c.state.in_(ACTIVE)).limit(1)):
            self.database.using_reserve(write)

    def _commit_steps(self, connection: sa.Connection, changes: Changes) -> None:
        forget(connection, changes.forgotten)
        for campaign, key in changes.reopened:
            connection.execute(_STEP, {"of": campaign, "at": key, "state": "pending", "outputs": None})
        updates, results = [], {}
        for campaign, key, attempts, result in changes.steps:
            values: dict[str, Any] = dict.fromkeys(("outputs", "flawed", "seconds", "provenance", "error"))
            if isinstance(result, StepResult):
                kept = {"outputs": result.outputs, "seconds": result.seconds, "provenance": result.provenance}
                values |= {**kept, "flawed": result.uncacheable}
                if attempts and not result.uncacheable:
                    results[key] = {"key": key, "summary": result.summary, **kept}
            elif result:
                values["error"] = storable(result)
            state = "done" if isinstance(result, StepResult) else "failed" if result else "pending"
            updates.append({"of": campaign, "at": key, "state": state, "attempts": attempts, **values})
        if results:
            connection.execute(self.database.insert_new(cache), [results[key] for key in sorted(results)])
        if updates:
            connection.execute(_STEP.where(steps.c.state != "done"), updates)

    @staticmethod
    def _commit_cell(connection: sa.Connection, campaign: str, cell: int, result: Json | str) -> None:
        place = {"campaign_id": campaign, "cell": cell}
        values: Json
        if isinstance(result, str):
            values, found = {"state": "failed", "error": storable(result)}, []
        else:
            stored = connection.scalar(sa.select(cells.c.doubts).filter_by(**place)) or ()
            planned = [doubt for doubt in stored if doubt == NO_ADAPTIVE_ATTACK]
            doubts, warnings = ([storable(text) for text in result.get(key, ())] for key in ("doubts", "warnings"))
            values = {"state": "done", "curves": result["curves"], "warnings": doubts + warnings}
            values["doubts"], found = doubts + planned, result["metrics"]
        if connection.execute(_CELL.where(cells.c.state != "done"), {"of": campaign, "at": cell, **values}).rowcount:
            if found:
                connection.execute(metrics.insert(), [{**place, "position": i, **row} for i, row in enumerate(found)])
            connection.execute(outbox.insert(), place)
