"""The commands that tell a user what there is."""

from pathlib import Path
from typing import Annotated

import typer

from quintain.jobs.cli.options import AsJson
from quintain.jobs.output import display

app = typer.Typer()


@app.command()
def init(
    file: Annotated[Path | None, typer.Argument(help="By default campaign.yaml, or search.yaml.")] = None,
    family: Annotated[str, typer.Option(help="blackbox, retrieval, stego, text, or search.")] = "blackbox",
) -> None:
    """Write a starter campaign that runs as it is, and a JSON Schema beside it for your editor."""
    from quintain.jobs.starter import write

    path = write(family, file)
    display.say(f"Wrote {path}. Next: quintain {'search' if family == 'search' else 'run'} {path}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of campaign and search files."""
    from quintain.jobs.schema import schema

    display.as_json(schema())


@app.command()
def methods(
    name: Annotated[str | None, typer.Argument(help="A name or a kind.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Write a reference page.")] = False,
    as_json: AsJson = False,
) -> None:
    """List everything registered, or show one method's settings and citation."""
    from quintain.jobs.planning.catalogue import catalogue, reference

    entries = catalogue(name)
    if as_json:
        display.as_json(entries)
    elif markdown:
        print(reference(entries), end="")
    elif name and entries[0]["kind"] != name:
        for entry in entries:
            display.method(entry)
    else:
        display.table(entries, ("kind", "name", "summary"))
