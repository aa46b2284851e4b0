"""The commands that run, follow and steer campaigns and searches."""

import contextlib
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quintain.core.work import Json
from quintain.jobs.cli.options import AsJson, File, Fresh, Id, Inline, Sets, connect, overrides_of
from quintain.jobs.cli.output import Output, writes_a_table
from quintain.jobs.output import display

if TYPE_CHECKING:
    from quintain.jobs.client import Client

app = typer.Typer()

_NEXT = {
    "failed": "`quintain logs {id}` has the details. Correct the cause and run the file again, "
    "or retry what failed with `quintain resume {id}`.",
    "cancelled": "`quintain resume {id}` continues it.",
}


def _finish(client: "Client", campaign: str, as_json: bool, winner: Path | None = None) -> None:
    """Show an ended campaign's results, and exit non-zero unless every cell is done."""
    from quintain.db.campaigns import messages
    from quintain.db.outages import retrying

    status = retrying(lambda: client.status(campaign))
    _show_results(client, status["id"], as_json, winner)
    for line in messages(client.database, status["id"]):
        if line["level"] == "note":
            display.say(line["message"], "dim")
    _say_requests(client.requests(status["id"]))
    display.say(f"{status['id']} {status['state']}", "green" if status["state"] == "done" else "red")
    if advice := _NEXT.get(status["state"]):
        display.say(advice.format_map(status))
    raise typer.Exit(status["state"] != "done")


def _say_requests(counts: dict[str, int]) -> None:
    for url, count in counts.items():
        display.say(f"Sent {count:,} requests to {url}.")


def _show_results(client: "Client", campaign: str, as_json: bool, winner: Path | None = None) -> None:
    from quintain.db.campaigns import why_stopped
    from quintain.db.results import metric_rows
    from quintain.db.schema import SEARCH
    from quintain.jobs.cli.findings import show

    status = client.status(campaign)
    if status["family"] == SEARCH:
        show(client, campaign, as_json, winner)
    elif as_json:
        for error in dict.fromkeys(cell["error"] for cell in client.cells(campaign) if cell["error"]):
            display.say(f"Failed: {error}", "red")
        display.as_json(metric_rows(client.database, campaign))
    else:
        display.cells(client.cells(campaign))
        display.conclusions(client.verdicts(campaign))
    if status["state"] == "failed" and (why := why_stopped(client.database, campaign)):
        display.say(why, "red")


@app.command()
def run(
    file: File,
    sets: Sets = None,
    inline: Inline = False,
    fresh: Fresh = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Run at most this many steps at once.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a campaign to its end and print the results."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    client = connect(inline)
    with display.watching() as watch, contextlib.redirect_stdout(sys.stderr):  # A user's code may print.
        handle = client.run(file, overrides_of(sets, {"execution.workers": workers}), watch, fresh=fresh)
    _finish(client, handle.id, as_json)


@app.command()
def search(
    file: Annotated[Path, typer.Argument(help="A search file.")],
    sets: Sets = None,
    inline: Inline = False,
    fresh: Fresh = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Where to write the winner.")] = None,
    as_json: AsJson = False,
) -> None:
    """Search a campaign's settings on validation data, then test the winner against the defaults."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    client = connect(inline)
    with display.watching() as watch, contextlib.redirect_stdout(sys.stderr):
        handle = client.search(file, overrides_of(sets), watch, fresh)
    _finish(client, handle.id, as_json, output)


@app.command()
def plan(file: File, sets: Sets = None, as_json: AsJson = False) -> None:
    """Check a campaign; show its cells, cached steps and estimated cost."""
    from quintain.jobs.planning.request_bounds import in_words

    found = connect().plan(file, overrides_of(sets))
    if as_json:
        return display.as_json(found)
    display.table(found["cells"])
    cost = display.duration(found["estimated_seconds"])
    counts = f"{len(found['cells'])} cells, {found['steps']} steps, {found['cached_steps']} of them cached"
    reasons = [f"Not cached: {each['step']}, since {each['why']}." for each in found["reasons"]]
    total = f"{counts}. The rest take roughly {cost} on one CPU core."
    return print(*found["notes"], *reasons, total, *map(in_words, found["requests"]), sep="\n")


@app.command()
def submit(
    file: File,
    sets: Sets = None,
    fresh: Fresh = False,
    priority: Annotated[int | None, typer.Option(help="Higher runs first.")] = None,
    as_json: AsJson = False,
) -> None:
    """Queue a campaign or a search, and print its id."""
    handle = connect().submit(file, overrides_of(sets, {"priority": priority}), fresh)
    return display.as_json({"id": handle.id}) if as_json else print(handle.id)


@app.command()
def status(campaign: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False) -> None:
    """Show one campaign, or all that are queued or running."""
    from quintain.db.campaigns import statuses

    client = connect()
    rows = [client.status(campaign)] if campaign else statuses(client.database, active=True)
    sent = client.requests(campaign) if campaign else {}
    if as_json:
        return display.as_json({**rows[0], "requests": sent} if campaign else rows)
    if not rows:
        return display.say("Nothing is queued or running.")
    display.statuses(rows)
    return _say_requests(sent)


@app.command("list")
def list_(limit: Annotated[int | None, typer.Option(min=1)] = None, as_json: AsJson = False) -> None:
    """List campaigns, newest first."""
    from quintain.db.campaigns import statuses

    rows = statuses(connect().database, limit=limit)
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
    from quintain.jobs.runtime.following import reaching

    client = reaching(campaign, connect, timeout)
    with display.watching() as watch:
        ended = client.wait(campaign, timeout, watch)
    _finish(client, ended["id"], as_json)


@app.command()
def cancel(campaign: Id) -> None:
    """Stop a campaign. What has finished is kept."""
    found = connect().cancel(campaign)
    display.say(f"{found['id']} {found['state']}")


@app.command()
def resume(campaign: Id, inline: Inline = False) -> None:
    """Continue a cancelled, failed or stranded campaign from its finished steps."""
    client = connect(inline)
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
    from quintain.db.campaigns import Status, messages
    from quintain.jobs.runtime.following import reaching

    def read() -> tuple[Status, list[Json]]:
        status = client.status(campaign)
        return status, messages(client.database, status["id"], after)

    client, after = connect(), 0
    while True:
        found, lines = reaching(campaign, read) if follow else read()
        if as_json:
            return display.as_json(lines)
        for line in lines:
            print(f"{line['time']:%Y-%m-%d %H:%M:%S}Z {line['level']:7} {line['message']}", flush=True)
            after = line["id"]
        if not follow or found["finished_at"]:
            return None
        time.sleep(0.5)


@app.command()
@writes_a_table
def results(
    out: Output,
    campaign: Id,
    samples: Annotated[bool, typer.Option("--samples", help="Per-sample rows instead of metrics.")] = False,
) -> None:
    """Show a campaign's results, or those so far."""
    out.check()
    client = connect()
    found = client.status(campaign)
    if found["state"] != "done":
        display.say(f"These results are partial, since the state of {found['id']} is {found['state']}.", "yellow")
    if samples:
        out.write(client.results(found["id"], samples))
    elif out.format in (None, "json") and not out.path:
        _show_results(client, found["id"], out.json)
    else:
        out.results(client, found["id"])


@app.command()
def examples(campaign: Id, folder: Annotated[Path, typer.Argument(help="A new folder.")]) -> None:
    """Write a campaign's successful examples as PNG files, with an index."""
    exact = connect().write_examples(campaign, folder)["exact"].to_pylist()
    display.say(f"{len(exact):,} examples are in {folder}, and listed in its index.csv.")
    if rounded := exact.count(False):
        advice = "so the PNG may not fool the model. Each is also a .npy file. `threat.levels: 256` avoids this."
        display.say(f"Rounding to 8 bits changed {rounded:,} of them, {advice}", "yellow")
