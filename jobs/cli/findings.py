"""How the command line shows a search, and writes its winner."""

from pathlib import Path
from typing import TYPE_CHECKING

from quintain.db.history import formatting
from quintain.jobs.output import display

if TYPE_CHECKING:
    from quintain.jobs.client import Client


def show(client: "Client", search: str, as_json: bool, winner: Path | None = None) -> None:
    from quintain.db.history import trials

    found = client.findings(search)
    if as_json:
        display.as_json(found)
    else:
        units = trials.units_of(client.database, found["trials"])
        display.table(
            {
                "trial": trial["number"],
                **{key: formatting.text(value) for key, value in trial["params"].items()},
                "samples": trial["size"],
                **{
                    formatting.words(formatting.measure(name)): formatting.number(units[name], value)
                    for name, value in trial["values"].items()
                },
                "state": trials.standing(trial, found) + ", in doubt" * bool(trial["doubts"]),
            }
            for trial in found["trials"]
        )
        if found.get("verdict"):
            display.console().print(found["verdict"], soft_wrap=True)
    if found["best"]:
        path = client.write_winner(search, winner)
        display.say(f"The winner is in {path}. Its whole test table: quintain results {found['test']['winner']}")
