"""The `quintain` command. Heavy modules are imported inside the commands that need them."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quintain.core.errors import QuintainError, redact, require
from quintain.jobs import cli_history, cli_rank, display

if TYPE_CHECKING:
    from quintain.jobs.client import Client

app = typer.Typer(
    help="Attack and defense evaluation, on a laptop or a cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
cluster = typer.Typer(help="Keep a cluster in the background.", no_args_is_help=True)
db = typer.Typer(help="Look after the database.", no_args_is_help=True)
mlflow = typer.Typer(help="The MLflow mirror.", no_args_is_help=True)
for _name, _group in (("cluster", cluster), ("db", db), ("mlflow", mlflow)):
    app.add_typer(_group, name=_name)
app.command()(cli_rank.rank)
app.add_typer(cli_history.app)

File = Annotated[Path, typer.Argument(help="A campaign file.")]
Id = Annotated[str, typer.Argument(help="A campaign's id, the start of one, or a name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Write JSON alone to stdout.")]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the file.")]
Inline = Annotated[bool, typer.Option("--inline", help="Run in this process, without Ray.")]


def _client(inline: bool = False, **settings: Any) -> "Client":
    from quintain.jobs.client import Client

    return Client(executor="inline" if inline else None, **settings)


def _overrides(sets: list[str] | None, named: dict[str, Any] | None = None) -> dict[str, Any]:
    from quintain.jobs.document import read_yaml

    overrides = {key: value for key, value in (named or {}).items() if value is not None}
    for each in sets or ():
        key, equals, value = each.partition("=")
        if not equals:
            raise QuintainError(f"--set takes KEY=VALUE, such as data.limit=50, not '{each}'.")
        overrides[key.strip()] = read_yaml(value, f"--set {key}")
    return overrides


def _finish(client: "Client", campaign: str, as_json: bool, winner: Path | None = None) -> None:
    """Show an ended campaign's results, and exit non-zero unless every cell is done."""
    status = client.status(campaign)
    _show_results(client, status["id"], as_json, winner)
    display.say(f"{status['id']} {status['state']}", "green" if status["state"] == "done" else "red")
    raise typer.Exit(status["state"] != "done")


def _show_results(client: "Client", campaign: str, as_json: bool, winner: Path | None = None) -> None:
    from quintain.db.results import metric_rows
    from quintain.db.schema import SEARCH
    from quintain.jobs.search.display import show

    if client.status(campaign)["family"] == SEARCH:
        return show(client, campaign, as_json, winner)
    if not as_json:
        return display.cells(client.cells(campaign))
    for error in dict.fromkeys(cell["error"] for cell in client.cells(campaign) if cell["error"]):
        display.say(f"Failed: {error}", "red")
    return display.as_json(metric_rows(client.database, campaign))


@app.command()
def init(
    file: Annotated[Path | None, typer.Argument(help="By default campaign.yaml, or search.yaml.")] = None,
    family: Annotated[str, typer.Option(help="blackbox, retrieval, stego, text, or search.")] = "blackbox",
) -> None:
    """Write a starter campaign, and a JSON Schema beside it for your editor."""
    from quintain.jobs.starter import write

    path = write(family, file)
    display.say(f"Wrote {path}. Next: quintain {'search' if family == 'search' else 'run'} {path}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of campaign and search files."""
    from quintain.jobs.schema import schema

    display.as_json(schema())


@app.command()
def run(
    file: File,
    sets: Sets = None,
    inline: Inline = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Run at most this many steps at once.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a campaign to its end and print the results."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    client = _client(inline)
    with display.watching() as watch:
        handle = client.run(file, _overrides(sets, {"execution.workers": workers}), watch)
    _finish(client, handle.id, as_json)


@app.command()
def search(
    file: Annotated[Path, typer.Argument(help="A search file.")],
    sets: Sets = None,
    inline: Inline = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Where to write the winner.")] = None,
    as_json: AsJson = False,
) -> None:
    """Search a campaign's settings on validation data, then test the winner against the defaults."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    client = _client(inline)
    with display.watching() as watch:
        handle = client.search(file, _overrides(sets), watch)
    _finish(client, handle.id, as_json, output)


@app.command()
def plan(file: File, sets: Sets = None, as_json: AsJson = False) -> None:
    """Check a campaign; show its cells, cached steps and estimated cost."""
    found = _client().plan(file, _overrides(sets))
    if as_json:
        return display.as_json(found)
    display.table(found["cells"])
    cost = display.duration(found["estimated_seconds"])
    counts = f"{len(found['cells'])} cells, {found['steps']} steps, {found['cached_steps']} of them cached"
    return print(*found["notes"], f"{counts}. The rest take roughly {cost} on one CPU core.", sep="\n")


@app.command()
def submit(
    file: File,
    sets: Sets = None,
    priority: Annotated[int | None, typer.Option(help="Higher runs first.")] = None,
    as_json: AsJson = False,
) -> None:
    """Queue a campaign or a search, and print its id."""
    handle = _client().submit(file, _overrides(sets, {"priority": priority}))
    return display.as_json({"id": handle.id}) if as_json else print(handle.id)


@app.command()
def status(campaign: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False) -> None:
    """Show one campaign, or all that are queued or running."""
    from quintain.db.campaigns import statuses

    client = _client()
    rows = [client.status(campaign)] if campaign else statuses(client.database, active=True)
    if as_json:
        return display.as_json(rows[0] if campaign else rows)
    return display.statuses(rows) if rows else display.say("Nothing is queued or running.")


@app.command("list")
def list_(limit: Annotated[int | None, typer.Option(min=1)] = None, as_json: AsJson = False) -> None:
    """List campaigns, newest first."""
    from quintain.db.campaigns import statuses

    rows = statuses(_client().database, limit=limit)
    if as_json:
        return display.as_json(rows)
    return display.statuses(rows) if rows else display.say("No campaigns yet. Start one with `quintain run FILE`.")


@app.command()
def wait(
    campaign: Id,
    timeout: Annotated[float | None, typer.Option(help="Seconds.")] = None,
    as_json: AsJson = False,
) -> None:
    """Wait for a campaign's end and print the results. Ctrl-C leaves it running."""
    client = _client()
    with display.watching() as watch:
        ended = client.wait(campaign, timeout, watch)
    _finish(client, ended["id"], as_json)


@app.command()
def cancel(campaign: Id) -> None:
    """Stop a campaign. What has finished is kept."""
    found = _client().cancel(campaign)
    display.say(f"{found['id']} {found['state']}")


@app.command()
def resume(campaign: Id, inline: Inline = False) -> None:
    """Continue a cancelled, failed or stranded campaign from its finished steps."""
    client = _client(inline)
    with display.watching() as watch:
        found = client.resume(campaign, watch).status()
    if client.settings.executor == "inline":
        _finish(client, found["id"], as_json=False)
    display.say(f"{found['id']} {found['state']}")


@app.command()
def logs(
    campaign: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until it ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what happened in a campaign, with tracebacks."""
    from quintain.db.campaigns import messages

    client, after = _client(), 0
    while True:
        found = client.status(campaign)
        lines = messages(client.database, found["id"], after)
        if as_json:
            return display.as_json(lines)
        for line in lines:
            print(f"{line['time']:%Y-%m-%d %H:%M:%S}Z {line['level']:7} {line['message']}", flush=True)
            after = line["id"]
        if not follow or found["finished_at"]:
            return None
        time.sleep(0.5)


@app.command()
def results(
    campaign: Id,
    file: Annotated[Path | None, typer.Argument(help="Where --csv or --parquet writes; by default stdout.")] = None,
    samples: Annotated[bool, typer.Option("--samples", help="Per-sample rows instead of metrics.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Write CSV.")] = False,
    parquet: Annotated[bool, typer.Option("--parquet", help="Write Parquet.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a campaign's results, or those so far."""
    if csv + parquet + as_json > 1 or (file and not (csv or parquet)) or (parquet and not file and sys.stdout.isatty()):
        raise QuintainError("Give one of --json, --csv [FILE] and --parquet FILE.")
    client = _client()
    found = client.status(campaign)
    if found["state"] != "done":
        display.say(f"{found['id']} is {found['state']}, so these results are partial.", "yellow")
    if csv or parquet:
        from quintain.jobs import export

        (export.write_csv if csv else export.write_parquet)(client.results(found["id"], samples), file)
    elif samples:
        (display.as_json if as_json else display.table)(client.results(found["id"], samples).to_pylist())
    else:
        _show_results(client, found["id"], as_json)


@app.command()
def methods(
    name: Annotated[str | None, typer.Argument(help="A name or a kind.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Write a reference page.")] = False,
    as_json: AsJson = False,
) -> None:
    """List everything registered, or show one method's settings and citation."""
    from quintain.jobs.catalogue import catalogue, reference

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


@cluster.command("up")
def cluster_up(
    workers: Annotated[int | None, typer.Option(min=1, help="By default one per core.")] = None,
) -> None:
    """Start a local cluster, or the supervisor at QUINTAIN_RAY_ADDRESS, and continue unfinished campaigns."""
    _client(workers=workers).cluster.up()
    cluster_status()


@cluster.command("down")
def cluster_down() -> None:
    """End the local cluster or the supervisor. Unfinished campaigns continue at the next `up`."""
    _client().cluster.down()
    display.say("The cluster is down.")


@cluster.command("status")
def cluster_status(as_json: AsJson = False) -> None:
    """Show whether a supervisor is alive, with its nodes and hosts."""
    found = _client().cluster.status()
    if as_json:
        return display.as_json(found)
    print(f"The cluster is up ({found['owner']})." if found["up"] else "The cluster is down.")
    if found["mlflow_backlog"]:
        print(f"{found['mlflow_backlog']} entries are waiting for MLflow.")
    return display.table(found["nodes"]) if found["up"] else None


@db.command()
def upgrade() -> None:
    """Create the schema, or migrate it to this release's."""
    from quintain.db.database import Database
    from quintain.db.schema import REVISION
    from quintain.jobs.settings import Settings

    before = Database(Settings.load().db_url).upgrade()
    display.say(f"The schema is at {REVISION}" + ("." if before == REVISION else f" (it was {before or 'empty'})."))


@mlflow.command()
def sync() -> None:
    """Send MLflow what it has missed. A running supervisor does this by itself."""
    from quintain.db.mirror import Mirror, backlog

    client = _client()
    if error := Mirror(client.database, client.settings.mlflow_uri, client.settings.home).drain():
        raise QuintainError(f"MLflow is still behind. {error}")
    display.say(f"{backlog(client.database)[0]} entries are waiting for MLflow.")


@mlflow.command()
def ui(port: int = 5000) -> None:
    """Serve MLflow's own UI for this workspace, on loopback and with its telemetry off."""
    from quintain.db.mirror import QUIET
    from quintain.jobs.settings import Settings

    settings = Settings.load()
    if settings.mlflow_uri.startswith("http"):
        raise QuintainError(f"The UI is already served at {settings.mlflow_uri}.")
    require("graphene", "ui")
    settings.home.mkdir(parents=True, exist_ok=True)
    os.chdir(settings.home)
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    store = {"MLFLOW_BACKEND_STORE_URI": settings.mlflow_uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, command, {**os.environ, **QUIET, **store})


def main() -> None:
    try:
        app()
    except (QuintainError, OSError) as error:
        display.say(redact(f"Error: {error}"), "red")
        sys.exit(2)
