"""Searches and their trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict

import sqlalchemy as sa

from quintain.core.work import Json
from quintain.db.campaigns import Progress, insert, log, rows
from quintain.db.database import Database, now, storable
from quintain.db.schema import ACTIVE, SEARCH, campaigns, outbox, trials

if TYPE_CHECKING:
    from quintain.core.plan import Job

_LIVE = campaigns.c.state.in_(ACTIVE)
_TRIAL = trials.c["number", "params", "state", "stages", "error"]
_OUTCOME = ("size", "state", "feasible", "doubts", "campaign", "error")
COLUMNS = ("search", "trial", *_OUTCOME)


class Stage(TypedDict):
    """A trial's result on one number of samples."""

    size: int | None
    campaign: str
    values: dict[str, float]
    feasible: bool
    doubts: NotRequired[list[str]]


@dataclass
class Trial:
    number: int
    params: Json
    state: Literal["running", "complete", "stopped", "failed"] = "running"
    stages: list[Stage] = field(default_factory=list)
    error: str | None = None


def doubted(stage: Stage) -> int:
    """A trial ranks behind every one with fewer doubts, so that none wins by making an attack fail."""
    return len(stage.get("doubts", ()))


def enqueue(database: Database, search: str, job: "Job", config: Json, inherited: Sequence[Trial], queue: str) -> None:
    with database.write() as connection:
        insert(connection, search, job, queue, {"family": SEARCH, "resolved": [config], "steps": 0})
        if inherited:
            connection.execute(trials.insert(), [{"campaign_id": search, **vars(trial)} for trial in inherited])


def live(database: Database, queue: str) -> list[str]:
    query = sa.select(campaigns.c.id).where(_LIVE, campaigns.c.family == SEARCH, campaigns.c.queue == queue)
    return [row["id"] for row in rows(database, query)]


def is_live(database: Database, search: str, queue: str) -> bool:
    return search in live(database, queue)


def config_of(database: Database, search: str) -> Json:
    [row] = rows(database, sa.select(campaigns.c.resolved).where(campaigns.c.id == search))
    return dict(row["resolved"][0])


def trials_of(database: Database, search: str) -> list[Trial]:
    query = sa.select(*_TRIAL).where(trials.c.campaign_id == search)
    return [Trial(**row) for row in rows(database, query.order_by(trials.c.number))]


def earlier_trials(database: Database, fingerprint: str) -> list[Trial]:
    """The trials that have results, from every search with this fingerprint."""
    same = campaigns.c.provenance["fingerprint"].as_string() == fingerprint
    query = sa.select(*_TRIAL).join(campaigns).where(same, trials.c.state.in_(("complete", "stopped")))
    return [Trial(**row) for row in rows(database, query.order_by(campaigns.c.submitted_at, trials.c.number))]


def report(database: Database, search: str) -> Json:
    """What a search has found so far. A trial's `value` is its first objective at the last stage it reached."""
    [row] = rows(database, sa.select(campaigns.c.findings, campaigns.c.headline).where(campaigns.c.id == search))
    shown = []
    for trial in trials_of(database, search):
        last = trial.stages[-1] if trial.stages else dict.fromkeys(("size", "campaign", "feasible"))
        value = trial.stages[-1]["values"].get(row["headline"]) if trial.stages and trial.state != "failed" else None
        head = {"number": trial.number, "params": trial.params, "state": trial.state, "error": trial.error}
        shown.append(
            {**head, "value": value, "complete": trial.state == "complete", "values": {}, "doubts": [], **last}
        )
    return {"id": search, "best": None, **(row["findings"] or {}), "trials": shown}


def trial_rows(database: Database, search: str) -> list[Json]:
    """A row per trial, with a key per setting, objective and constraint."""
    return [
        {"search": search, "trial": trial["number"], **trial["params"], **trial["values"]}
        | {key: trial[key] for key in _OUTCOME}
        for trial in report(database, search)["trials"]
    ]


def begin(database: Database, search: str, message: str) -> None:
    with database.write() as connection:
        connection.execute(campaigns.update().where(campaigns.c.id == search, _LIVE).values(state="running"))
        connection.execute(outbox.insert().values(campaign_id=search))
        log(connection, search, message)


def note(database: Database, search: str, message: str) -> None:
    with database.write() as connection:
        log(connection, search, message, "warning")


def save(database: Database, search: str, trial: Trial, progress: Progress) -> None:
    row = {**vars(trial), "error": trial.error and storable(trial.error)}
    with database.write() as connection:
        connection.execute(campaigns.update().where(campaigns.c.id == search, _LIVE).values(**progress))
        connection.execute(trials.delete().filter_by(campaign_id=search, number=trial.number))
        connection.execute(trials.insert().values(campaign_id=search, **row))
        if trial.state == "failed":
            log(connection, search, f"trial {trial.number} failed: {trial.error}", "warning")
        elif trial.state != "running":
            values = ", ".join(f"{name} {value:.4g}" for name, value in trial.stages[-1]["values"].items())
            log(connection, search, f"trial {trial.number} {trial.state}: {values}")


def end(database: Database, search: str, state: str, message: str, findings: Json | None = None) -> None:
    done = {"steps_done": campaigns.c.steps, "progress": 1} if findings else {}
    ending = campaigns.update().where(campaigns.c.id == search, _LIVE)
    ending = ending.values(state=state, findings=findings, finished_at=now(), eta=None, **done)
    with database.write() as connection:
        if connection.execute(ending).rowcount:
            connection.execute(outbox.insert().values(campaign_id=search))
            log(connection, search, message, "info" if findings else "error")
