"""The commands that look at past campaigns."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from quintain.core.errors import QuintainError
from quintain.core.work import Json
from quintain.jobs.cli.options import AsJson, Id, connect
from quintain.jobs.cli.output import FORMATS, Output, writes_a_table
from quintain.jobs.output import display

app = typer.Typer()

Pattern = Annotated[str | None, typer.Option(help="A label or a name; * stands for anything.")]
Date = Annotated[str | None, typer.Option(metavar="DATE", help="Such as 2027-01-31, or an age: 12h, 7d, 2w.")]
Conditions = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only cells with this setting.")]

_SCREEN = 50


@app.command()
@writes_a_table
def history(
    out: Output,
    family: Annotated[str | None, typer.Option(help="Such as blackbox.")] = None,
    name: Annotated[str | None, typer.Option(help="A campaign's name; * stands for anything.")] = None,
    victim: Pattern = None,
    attack: Pattern = None,
    defense: Pattern = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="CONDITION", help="Any setting, as in 'threat.eps<=8/255'.")
    ] = None,
    tag: Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="One of the file's `tags`.")] = None,
    since: Date = None,
    until: Date = None,
    metric: Annotated[str | None, typer.Option(help="By default tables show the headline, and files all.")] = None,
    strongest: Annotated[bool, typer.Option("--strongest", help="Single attacks, the strongest first.")] = False,
    best: Annotated[bool, typer.Option("--best", help="Each defender's verdict, the best first.")] = False,
    data: Annotated[str | None, typer.Option(help="Part of the test data's name.")] = None,
    threat: Annotated[str | None, typer.Option(help="Words of the threat, such as 'linf 8/255'.")] = None,
    trials: Annotated[bool, typer.Option("--trials", help="Include the campaigns that searches ran.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many cells.")] = None,
) -> None:
    """Find results across campaigns, newest first."""
    from quintain.db.history import lookup
    from quintain.jobs.history import COLUMNS
    from quintain.jobs.output import tables

    out.check()
    filters = lookup.Filter(
        family,
        name,
        victim,
        attack,
        defense,
        where or (),
        tag or (),
        since,
        until,
        metric,
        strongest,
        trials,
        data,
        threat,
        best,
    )
    found = lookup.find_cells(connect().database, filters, every_metric=out.for_programs)
    shown = found[: limit or (None if out.format else _SCREEN)]
    if out.for_programs:
        out.write(lookup.metric_rows(shown, metric), COLUMNS)
    else:
        out.present(tables.history(shown, metric, best))
    if not found:
        display.say("No finished cell matches.")
    elif not limit and len(shown) < len(found):
        display.say(f"The first {len(shown)} of {len(found):,} cells. See --limit, or write them all to a file.", "dim")


@app.command()
@writes_a_table
def compare(
    out: Output,
    a: Id,
    b: Annotated[str, typer.Argument(help="The campaign to judge against A.")],
    in_a: Conditions = None,
    in_b: Conditions = None,
    metric: Annotated[str | None, typer.Option(help="Show this metric, and judge it beside the headline.")] = None,
    fail_on_regression: Annotated[
        bool,
        typer.Option(
            "--fail-on-regression",
            help="Exit with 1 if B is clearly worse, in doubt or unfinished. B~1 is then the last accepted run.",
        ),
    ] = False,
    tolerance: Annotated[float, typer.Option(min=0, help="A fall that is no regression, such as 0.02.")] = 0,
) -> None:
    """Set B against A, cell by cell and sample by sample."""
    from quintain.db.history import comparison, gate
    from quintain.jobs.output import tables

    out.check()
    client = connect()

    def compared(a: str, b: str) -> comparison.Comparison:
        return comparison.compare(client.database, client.artifacts, a, b, in_a or (), in_b or (), tolerance, metric)

    decision = gate.decide(client.database, a, b, compared) if fail_on_regression else gate.Decision(compared(a, b), [])
    if found := decision.comparison:
        headline = found.b["headline"]
        wanted = metric or (None if out.for_programs or headline not in found.by_metric else headline)
        rows = [row for row in found.rows if wanted in (None, row["metric"])]
        for letter, head in (("A", found.a), ("B", found.b)):
            display.say(f"{letter}: {head['id']} {head['name']}")
        if out.for_programs:
            out.write(rows)
        else:
            out.present(tables.comparison(rows))
        doubts = dict.fromkeys(f"In doubt: {doubt}" for row in rows for doubt in row["doubts"])
        for remark in (*doubts, *(f"Warning: {warning}" for warning in found.warnings)):
            display.say(remark, "yellow")
        if found.caveat:
            display.say(found.caveat, "dim")
        display.say(found.sentence, "red" if found.regressions else "")
    else:
        out.write([], ("metric", "verdict"))
        display.say(f"No earlier run of {b} was accepted, so there is nothing to compare it with.")
    if fail_on_regression:
        display.say(*(("The gate fails.", "red") if decision.objections else ("The gate passes.", "green")))
        for objection in decision.objections:
            display.say(objection, "red")
    raise typer.Exit(1 if decision.objections else 0)


@app.command()
def accept(campaign: Id) -> None:
    """Make a run the baseline of `compare --fail-on-regression`, after a change that was meant."""
    display.say(f"{connect().accept(campaign)} is now the baseline of later runs of its name.")


@app.command()
@writes_a_table
def query(
    out: Output,
    sql: Annotated[str, typer.Argument(help="A SELECT over campaigns, cells, metrics, samples, trials or steps.")],
) -> None:
    """Ask in SQL, read-only. 'DESCRIBE metrics' lists a view's columns."""
    out.check()
    found = connect().query(sql)
    out.write(found)
    if not len(found):
        display.say("No rows.")


@app.command()
@writes_a_table
def export(
    out: Output,
    campaign: Id,
    as_written: Annotated[bool, typer.Option("--as-written", help="The file as it was submitted.")] = False,
) -> None:
    """Write a campaign's resolved file, to run it again; or, in a table's format, its results."""
    from quintain.jobs.planning.document import write_yaml

    client = connect()
    if not out.format:
        if out.path and out.path.suffix.lower() not in (".yaml", ".yml"):
            raise QuintainError(f"The format of {out.path} is unclear. End it in .yaml, {', '.join(FORMATS)}.")
        return write_yaml(client.export(campaign, as_written), out.path or sys.stdout)
    return out.results(client, client.status(campaign)["id"])


@app.command()
def delete(campaigns: Annotated[list[str], typer.Argument(help="Ids or names.")]) -> None:
    """Delete campaigns that have ended. With a search go its trials."""
    count = connect().delete(*campaigns)
    display.say(f"Deleted {count} campaign{'s' * (count > 1)}. `quintain collect` frees the files that only they used.")


@app.command()
def collect(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    grace: Annotated[float, typer.Option(min=0, help="Spare unrecorded files newer than this many seconds.")] = 3600,
    alone: Annotated[bool, typer.Option("--alone", help="No other database still uses this artifact store.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove the artifacts and cached steps that no campaign refers to."""
    from rich.filesize import decimal

    freed: Json = connect().collect(dry_run, grace, alone)
    if as_json:
        return display.as_json(freed)
    print(f"{'Would remove' if dry_run else 'Removed'} {freed['removed']:,} files ({decimal(freed['bytes'])}).")
    if freed["spared"]:
        print(
            f"{freed['spared']:,} more ({decimal(freed['spared_bytes'])}) are so new that a submission may want them. "
            "If none is under way, --grace 0 removes them too."
        )
    return None


@app.command()
def report(
    campaign: Id,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file.")],
    other: Annotated[str | None, typer.Argument(help="A second campaign, to judge against the first.")] = None,
) -> None:
    """Write a campaign's page as one self-contained HTML file, or set two campaigns side by side in one."""
    connect().report(other or campaign, output, against=other and campaign)
    display.say(f"Wrote {output}.")


@app.command()
def dashboard(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8400,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(envvar="QUINTAIN_DASHBOARD_TOKEN", help="What visitors must give.")
    ] = None,
    allow_cancel: Annotated[bool, typer.Option("--allow-cancel", help="Let visitors cancel campaigns.")] = False,
    mlflow_url: Annotated[str | None, typer.Option(help="Where visitors reach MLflow's UI.")] = None,
) -> None:
    """Serve the dashboard: read-only, and on loopback."""
    from quintain.dashboards.pages import Dashboard, mlflow_ui
    from quintain.dashboards.server import serve

    client = connect()
    pages = Dashboard(
        client.database, client.artifacts, mlflow_ui(mlflow_url or client.settings.mlflow_uri), allow_cancel
    )
    serve(pages, host, port, token, display.say)
