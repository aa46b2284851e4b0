"""The commands that look after the cluster, the database and MLflow."""

import os
import sys
from typing import Annotated

import typer

from quintain.core.errors import QuintainError, require
from quintain.jobs.cli.options import AsJson, connect
from quintain.jobs.output import display

app = typer.Typer()
cluster = typer.Typer(help="Keep a cluster in the background.", no_args_is_help=True)
db = typer.Typer(help="Look after the database.", no_args_is_help=True)
mlflow = typer.Typer(help="The MLflow mirror.", no_args_is_help=True)
for _name, _group in (("cluster", cluster), ("db", db), ("mlflow", mlflow)):
    app.add_typer(_group, name=_name)


@cluster.command("up")
def cluster_up(
    workers: Annotated[int | None, typer.Option(min=1, help="By default one per core.")] = None,
    take_over: Annotated[bool, typer.Option("--take-over", help="Run a stopped cluster's queue here.")] = False,
) -> None:
    """Start a local cluster, or the supervisor at QUINTAIN_RAY_ADDRESS, and continue unfinished campaigns."""
    connect(workers=workers).cluster.up(take_over)
    cluster_status()


@cluster.command("down")
def cluster_down() -> None:
    """End the local cluster or the supervisor. Unfinished campaigns continue at the next `up`."""
    connect().cluster.down()
    display.say("The cluster is down.")


@cluster.command("status")
def cluster_status(as_json: AsJson = False) -> None:
    """Show whether a supervisor is alive, with its nodes and hosts."""
    found = connect().cluster.status()
    if as_json:
        return display.as_json(found)
    print(f"The cluster is up ({found['owner']})." if found["up"] else "The cluster is down.")
    if found["mlflow_backlog"]:
        print(f"{found['mlflow_backlog']} entries are waiting for MLflow.")
    if waiting := found.get("waiting_for"):
        print(f"Steps are waiting for Ray to grant {' and '.join(f'{n:g} {name}' for name, n in waiting.items())}.")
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
    from quintain.db.mirror import backlog
    from quintain.jobs.runtime.mirroring import catch_up

    client = connect()
    if error := catch_up(client.database, client.settings):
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
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    store = {"MLFLOW_BACKEND_STORE_URI": settings.mlflow_uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, command, {**os.environ, **QUIET, **store})
