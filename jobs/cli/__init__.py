"""The `quintain` command. Heavy modules are imported inside the commands that need them."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from quintain.core.errors import QuintainError, redact
from quintain.jobs.cli import campaigns, history, rank, reference, services
from quintain.jobs.output import display

app = typer.Typer(
    help="Attack and defense evaluation, on a laptop or a cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _commands in (campaigns, history, rank, reference, services):
    app.add_typer(_commands.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"quintain {version('quintain')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # It would report each of its objects as a leak.
        gc.freeze()


def main() -> None:
    # Looking for cycles among modules and rows, as they load and again at exit, would take a fifth of the time.
    gc.set_threshold(10**5)
    atexit.register(_skip_last_collection)
    try:
        app()
    except (QuintainError, OSError) as error:
        display.say(redact(f"Error: {error}"), "red")
        sys.exit(2)
