"""How the command line shows a search, and writes its winner."""

from pathlib import Path
from typing import TYPE_CHECKING

from quintain.db.history import formatting
from quintain.jobs.output import display

if TYPE_CHECKING:
    from quintain.jobs.client import Client


def show(client: "Client", search: str, as_json: bool, winner: Path | None = None) -> None:
    found = client.findings(search)
    if as_json:
        display.as_json(found)
    else:
        front = found.get("front", ())
        peer = "front" if len(found.get("objectives", ())) > 1 else "tied"
        display.table(
            {
                "trial": trial["number"],
                **trial["params"],
                "samples": trial["size"],
                **{formatting.measure(name): value for name, value in trial["values"].items()},
                "state": trial["state"]
                + ", infeasible" * (trial["feasible"] is False)
                + ", in doubt" * bool(trial["doubts"]),
                "": "winner"
                if trial["number"] == (found["best"] or {}).get("number")
                else peer
                if trial["number"] in front
                else "",
            }
            for trial in found["trials"]
        )
        if found.get("verdict"):
            display.console().print(found["verdict"], soft_wrap=True)
    if found["best"]:
        path = client.write_winner(search, winner)
        display.say(f"The winner is in {path}. Its whole test table: quintain results {found['test']['winner']}")
