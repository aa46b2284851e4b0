"""How a search's trials read, alike in tables and on pages."""

from quintain.core.work import Json
from quintain.db import results
from quintain.db.database import Database


def standing(trial: Json, found: Json) -> str:
    """In a word or two, how a trial fared among the search's findings."""
    if trial["state"] != "complete":
        return "stopped early" if trial["state"] == "stopped" else str(trial["state"])
    if not trial["feasible"]:
        return "infeasible"
    if trial["number"] not in found.get("front", ()):
        return "complete"
    if trial["number"] == found["best"]["number"]:
        return "winner"
    return "Pareto front" if found["objectives"][1:] else "tied"


def units_of(database: Database, trials: list[Json]) -> dict[str, str | None]:
    """The unit of each objective and constraint that the trials measured."""
    ran = results.units(database, [trial["campaign"] for trial in trials if trial["values"]])
    # A name starts with its metric's.
    return {name: ran.get(name.partition(" ")[0]) for trial in trials for name in trial["values"]}
