"""The regression gate: a run passes if it is not in doubt, and is not clearly worse than the last accepted run."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa

from quintain.core.errors import QuintainError
from quintain.db.campaigns import rows
from quintain.db.database import Database
from quintain.db.history import records
from quintain.db.history.comparison import Comparison
from quintain.db.schema import campaigns


@dataclass
class Decision:
    comparison: Comparison | None
    """None where no earlier run was accepted."""
    objections: list[str]
    """Why the run does not pass."""


def decide(database: Database, a: str, b: str, compare: Callable[[str, str], Comparison]) -> Decision:
    """Judge B against A. Where A is `B~1`, the baseline is the last accepted run, and the decision is recorded."""
    run, earlier = records.resolve(database, b), re.fullmatch(r"(.+)~1", a, re.DOTALL)
    if not earlier or records.heads(database, campaigns.c.name == a) or records.resolve(database, earlier[1]) != run:
        found = compare(a, run)
        return Decision(found, found.objections)
    decision = _against(_last_accepted(database, run, compare), run, compare)
    # A failure is final, so that of two gates on one run the later cannot undo the earlier.
    undecided = campaigns.c.gate.is_(None) | (campaigns.c.gate == "passed")
    ended = campaigns.update().where(campaigns.c.id == run, campaigns.c.state == "done", undecided)
    with database.write() as connection:
        connection.execute(ended.values(gate="failed" if decision.objections else "passed"))
    return decision


def accept(database: Database, name: str) -> str:
    """Make a finished run the baseline of later ones, whatever a gate said of it. Returns its id."""
    run = records.resolve(database, name)
    with database.write() as connection:
        finished = campaigns.update().where(campaigns.c.id == run, campaigns.c.state == "done")
        if not connection.execute(finished.values(gate="accepted")).rowcount:
            raise QuintainError(f"{name} has not finished without a failure, so it cannot be a baseline.")
    return run


def _against(baseline: str | None, run: str, compare: Callable[[str, str], Comparison]) -> Decision:
    found = compare(baseline or run, run)  # Against itself, only its own doubts and failures count.
    changed = [
        f"{text} If that is meant, `quintain accept {run}` makes this run the baseline." for text in found.unlike
    ]
    return Decision(found if baseline else None, found.objections + changed)


def _last_accepted(database: Database, run: str, compare: Callable[[str, str], Comparison]) -> str | None:
    """Where no earlier run is recorded as accepted, those that met no gate are judged in turn, from the oldest."""
    [head] = records.heads(database, campaigns.c.id == run)
    line = records.before(database, head)
    decided = sa.select(*campaigns.c["id", "gate"]).where(campaigns.c.name == head["name"])
    marks = {row["id"]: row["gate"] for row in rows(database, decided)}
    baseline = next((each for each in line if marks[each] in ("passed", "accepted")), None)
    for each in () if baseline else reversed(line):
        try:
            passes = not marks[each] and not _against(baseline, each, compare).objections
        except QuintainError:  # It shares no cell with the baseline, or lacks those that were chosen.
            continue
        baseline = each if passes else baseline
    return baseline
