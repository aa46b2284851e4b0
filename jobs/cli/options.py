"""The arguments that commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quintain.core.errors import QuintainError

if TYPE_CHECKING:
    from quintain.jobs.client import Client

File = Annotated[Path, typer.Argument(help="A campaign file.")]
Id = Annotated[str, typer.Argument(help="An id, the start of one, a name, or NAME~1 for that name's run before.")]
AsJson = Annotated[bool, typer.Option("--json", help="Write JSON alone to stdout.")]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the file.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Ignore the cache, and replace what it holds.")]
Inline = Annotated[bool, typer.Option("--inline", help="Run in this process, without Ray.")]


def connect(inline: bool = False, **settings: Any) -> "Client":
    from quintain.jobs.client import Client

    return Client(executor="inline" if inline else None, **settings)


def overrides_of(sets: list[str] | None, named: dict[str, Any] | None = None) -> dict[str, Any]:
    from quintain.jobs.planning.document import read_yaml

    overrides = {key: value for key, value in (named or {}).items() if value is not None}
    for each in sets or ():
        key, equals, value = each.partition("=")
        if not equals:
            raise QuintainError(f"--set takes KEY=VALUE, such as data.limit=50, not '{each}'.")
        overrides[key.strip()] = read_yaml(value, f"--set {key}")
    return overrides
